"""Finds the kinds of message that a chat template drops without a word, by rendering a sample of each."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, TypeAlias

from tensmith.base.errors import InputError, UnsupportedError

Messages: TypeAlias = list[dict[str, Any]]

_ASKED, _SOUGHT, _ID = "q7Asked", "q7Sought", "q7Call000"


def without_omissions(messages: Messages, render: Callable[[Messages], str]) -> Messages:
    """Joins the system messages at the start if the template takes only one, and refuses other losses."""

    def rendered(sample: Messages) -> str:
        try:
            return render(sample)
        except InputError:
            return ""

    def refuse_if_dropped(what: str, *sample: dict[str, Any]) -> None:
        prompt = rendered([_said("user", _ASKED), *sample])
        if _ASKED in prompt and _SOUGHT not in prompt:
            raise UnsupportedError(f"the messages hold {what}, which this model's chat template cannot show")

    first = [each["content"] for each in takewhile(lambda each: each["role"] == "system", messages)]
    rest = messages[len(first) :]
    if any(each["role"] == "system" for each in rest):
        sample = _said("assistant", "."), _said("system", _SOUGHT), _said("user", ".")
        refuse_if_dropped("a system message that is not at the start", *sample)
    if any(each.get("tool_calls") for each in rest):
        refuse_if_dropped("a call of a tool", *_exchange(_SOUGHT, "."))
    if any(each["role"] == "tool" for each in rest):
        refuse_if_dropped("a tool's result", *_exchange("f", _SOUGHT))
    if len(first) > 1 and all(isinstance(each, str) for each in first):
        prompt = rendered([_said("system", _ASKED), _said("system", _SOUGHT), _said("user", ".")])
        if not (_ASKED in prompt and _SOUGHT in prompt):
            return [messages[0] | {"content": "\n\n".join(first)}, *rest]
    return messages


def _said(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _exchange(name: str, result: str) -> Messages:
    call = {"id": _ID, "type": "function", "function": {"name": name, "arguments": {}}}
    return [_said("assistant", "") | {"tool_calls": [call]}, _said("tool", result) | {"tool_call_id": _ID}]
