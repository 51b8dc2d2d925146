"""What the routes' answers have in common."""

import secrets
import string
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeAlias

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tensmith.llm.streams import Follower, Stream
from tensmith.serving.errors import RefusalError, refusal_of
from tensmith.serving.fields import Sampling
from tensmith.serving.updates import Update, call_updates

Json: TypeAlias = dict[str, Any]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def new_call_id() -> str:
    """Mistral's template takes no other form."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def heading(request: Request, prefix: str, kind: str) -> Json:
    name = request.app.state.model_name
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": name}


def whole(value: Json) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


def streamed(events: AsyncIterator[Json], failure: Callable[[RefusalError], Json] | None = None) -> Response:
    """Server-sent events. Those of `/v1/responses` are named, and have a `failure` of their own."""

    def frame(event: Json) -> bytes:
        name = b"event: %b\n" % event["type"].encode() if failure else b""
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))

    async def frames() -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield frame(event)
        except Exception as error:  # the status has been sent
            yield frame((failure or RefusalError.body)(refusal_of(error)))
        if not failure:
            yield b"data: [DONE]\n\n"

    return StreamingResponse(frames(), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})


def usage_of(streams: Sequence[Stream[str]], each_prompt: int) -> Json:
    """`each_prompt` streams in a row share a prompt, which counts once."""
    prompt, made = (
        sum(x.prompt_tokens for x in streams[::each_prompt]),
        sum(x.generated_tokens for x in streams),
    )
    return {
        "prompt_tokens": prompt,
        "completion_tokens": made,
        "total_tokens": prompt + made,
        "prompt_tokens_details": {"cached_tokens": sum(x.cached_tokens for x in streams[::each_prompt])},
    }


async def chunks(
    head: Json,
    body: Sampling,
    each_prompt: int,
    updates: AsyncIterator[Update],
    choice: Callable[[Update], Json],
) -> AsyncIterator[Json]:
    ended: list[Stream[str]] = []
    async for update in updates:
        ended += filter(None, [update.ended])
        yield head | {"choices": [choice(update)]}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage_of(ended, each_prompt)}


async def gathered(updates: AsyncIterator[Update]) -> list[Update]:
    """One update for each choice, with all of it."""
    choices, content = [], []
    async for update in updates:
        content.append(update.content)
        if stream := update.ended:
            found = stream.reasoning, call_updates(Follower(stream).findings.call_texts, []), stream.logprobs
            choices.append(Update(update.choice, "".join(content), *found, stream))
            content.clear()
    return choices


async def answer(
    head: Json,
    body: Sampling,
    each_prompt: int,
    updates: AsyncIterator[Update],
    choice: Callable[[Update], Json],
) -> Response:
    if body.stream:
        return streamed(chunks(head, body, each_prompt, updates, choice))
    choices = await gathered(updates)
    usage = usage_of([each.ended for each in choices if each.ended], each_prompt)
    return whole(head | {"choices": [*map(choice, choices)], "usage": usage})
