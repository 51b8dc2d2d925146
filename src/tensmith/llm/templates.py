"""Renders chat templates as `transformers` does. They come from strangers, so they run in Jinja's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tensmith.base.errors import InputError, ModelError
from tensmith.llm.json_values import plain
from tensmith.llm.omissions import Messages, without_omissions

_REASONING = ("reasoning_content", "thinking", "reasoning")


def render_chat(
    templates: Mapping[str, str],
    special_tokens: Mapping[str, str],
    messages: object,
    variables: object,
    escape: Callable[[Any], Any] = lambda value: value,
    *,
    adapt: Callable[[dict[str, Any]], None] | None = None,
) -> str:
    """The prompt that asks for the assistant's next message.

    `escape` changes what the caller gave. `adapt` then changes the variables to what this template takes,
    and with it no message is dropped in silence.
    """
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise InputError(f"variables must map names to values, but is {variables!r}")
    context = {"tools": None, "documents": None, "add_generation_prompt": True, **special_tokens}
    context |= escape(plain(variables, "variables"))
    chat = escape(_checked_messages(messages))
    name = "tool_use" if context["tools"] is not None and "tool_use" in templates else "default"
    if name not in templates:
        raise ModelError(f"none of the model's chat templates is called 'default': {', '.join(templates)}")
    template = _compiled(templates[name])

    def render(chat: Messages) -> str:
        own = context | {"messages": chat}
        try:
            if adapt:
                adapt(own)
            return template.render(own)
        except InputError:
            raise
        except SecurityError as error:
            raise ModelError(f"the chat template tried to leave its sandbox: {error}") from None
        except Exception as error:  # a template can fail as any Python expression can
            raise InputError(
                f"the chat template failed on these messages: {type(error).__name__}: {error}"
            ) from error

    return render(without_omissions(chat, render) if adapt else chat)


def _checked_messages(messages: object) -> list[dict[str, Any]]:
    example = '{"role": "user", "content": "Hi"}'
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise InputError(
            f"messages must be a list of one or more dicts such as {example}, not {messages!r:.60}"
        )
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"message {number} must be a dict with a role, such as {example}")
        content = message.get("content")
        if not isinstance(content, str | list) and not (content is None and message.get("tool_calls")):
            raise InputError(f"message {number} must have a string as its content, not {content!r:.60}")
    # A template would print a None as "None".
    given = [{key: value for key, value in each.items() if value is not None} for each in messages]
    for each in given:  # templates know a message's reasoning by several names
        if name := next((name for name in _REASONING if name in each), None):
            each["reasoning_content"] = each[name]
            each.setdefault("thinking", each[name])
    checked: list[dict[str, Any]] = plain(given, "messages")
    for each in checked:
        for call in each["tool_calls"] if isinstance(each.get("tool_calls"), list) else ():
            _decode_arguments(call.get("function", call) if isinstance(call, dict) else None)
    return checked


def _decode_arguments(function: object) -> None:
    """OpenAI's messages have a call's arguments as text, and templates take an object."""
    if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
        try:
            function["arguments"] = json.loads(text or "{}")
        except (ValueError, RecursionError):
            raise InputError(f"the arguments of an earlier call are not JSON: {text!r:.60}") from None


@lru_cache(maxsize=16)
def _compiled(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
        dict=lambda *pairs, **items: dict(*pairs, **items),  # the class's own methods could change any dict
        namespace=_Namespace,
    )
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        raise ModelError(f"the chat template is malformed at line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError) as error:  # it passed Jinja, but not Python's compiler
        raise ModelError(f"the chat template is malformed: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """Has no attribute such as `__html__`, which Python or Jinja would call from outside the sandbox."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what the models were trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {message}")
