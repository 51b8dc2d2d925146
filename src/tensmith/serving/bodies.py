"""Reads a request's body, within limits, into the type that describes it."""

import asyncio
import re
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from tensmith.serving.errors import RefusalError, other_model

MOST_BYTES = 4 << 20
MOST_NESTING = 64
MOST_SCHEMA_BYTES = 256 << 10
PATIENCE_SECONDS = 30
_FREE_FORM = ("schema", "parameters", "chat_template_kwargs")  # in which a null is a value


class Fields(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """A field that is not known might have changed the answer, so it is refused."""


class Body(Fields, kw_only=True):
    model: str | None = None
    user: str | None = None


Parsed = TypeVar("Parsed", bound=Body)


async def read_body(request: Request, kind: type[Parsed]) -> Parsed:
    """A field that is null counts as absent."""
    try:
        value = msgspec.json.decode(await _content(request), type=dict[str, Any])
    except RecursionError:
        raise _too_deep(None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RefusalError(f"the body must be a JSON object: {error}") from None
    for name, each in value.items():
        shallow(each, name)
    try:
        body = msgspec.convert(_without_nulls(value), kind)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(.*)`$", str(error)) or re.search(r"field `(.*)`", str(error))
        message = str(error).replace(
            "Object contains unknown field", "this server does not support the field"
        )
        raise RefusalError(f"{message:.300}", field[1][:100] if field else None) from None
    name = request.app.state.model_name
    if body.model not in (None, name):
        raise other_model(name)
    return body


def small_schema(schema: Any, field: str) -> Any:
    if len(msgspec.json.encode(schema)) > MOST_SCHEMA_BYTES:
        raise RefusalError(f"{field} may have at most {MOST_SCHEMA_BYTES:,} bytes", field)
    return schema


async def _content(request: Request) -> bytearray:
    content = bytearray()
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            async for chunk in request.stream():
                content += chunk
                if len(content) > MOST_BYTES:
                    raise RefusalError(f"the body may have at most {MOST_BYTES:,} bytes", status=413)
    except (TimeoutError, ClientDisconnect):
        raise RefusalError(f"the body did not arrive within {PATIENCE_SECONDS} s", status=408) from None
    return content


async def disconnection(request: Request) -> None:
    """Returns once the client has gone. Its body must have been read."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        given = ((name, each) for name, each in value.items() if each is not None)
        return {name: each if name in _FREE_FORM else _without_nulls(each) for name, each in given}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def shallow(value: Any, field: str) -> Any:
    level = [value]
    for _ in range(MOST_NESTING):
        parts = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list)
        )
        level = [each for part in parts for each in part]
    if level:
        raise _too_deep(field)
    return value


def _too_deep(field: str | None) -> RefusalError:
    return RefusalError(f"{field or 'the body':.100} may be nested at most {MOST_NESTING} deep", field)
