"""The tools that a chat offers, and the forms in which models call them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.llm.grammars import json_rule


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallFormat:
    """A JSON object with a name and arguments, or a list of those, between two markers."""

    opening: str  # with none, the call is the whole reply
    closing: str = ""
    is_list: bool = False
    key: str = "arguments"


# By what a chat template spells. Those that are None give their arguments in some other syntax.
_FORMATS = {
    "<function=": None,
    "[ARGS]": None,
    "<tool_call>": CallFormat("<tool_call>", "</tool_call>"),  # Qwen, SmolLM3, Granite 4, Hermes
    "[TOOL_CALLS]": CallFormat("[TOOL_CALLS]", is_list=True),  # Mistral
    "<|tool_call|>": CallFormat("<|tool_call|>", "<|/tool_call|>", is_list=True),  # Granite 3
    '"parameters": ': CallFormat("", key="parameters"),  # Llama 3
}


def call_format(templates: Iterable[str]) -> CallFormat:
    text = "\0".join(templates)
    if found := next((format for sign, format in _FORMATS.items() if sign in text), None):
        return found
    raise UnsupportedError("tools cannot be used, since this model's form of a call is not one that is known")


class Tools:
    """`given` is as in OpenAI's interface. `choice` is "auto", "required" or the name of one."""

    def __init__(self, given: object, choice: object, format: CallFormat, parallel: bool) -> None:
        if not isinstance(given, Sequence) or isinstance(given, str):
            raise InputError(f"tools must be a list, not {given!r:.60}")
        self._functions = {function["name"]: function for function in map(_function, given)}
        if len(self._functions) < len(given):
            raise InputError("two of the tools have the same name")
        if choice not in ("auto", "required"):
            if not isinstance(choice, str) or choice not in self._functions:
                raise InputError(
                    f"tool_choice must be auto, required, none or a tool's name, not {choice!r:.60}"
                )
            self._functions, parallel = {choice: self._functions[choice]}, False
        self.format, self.is_required, self.parallel = format, choice != "auto", parallel

    def grammar(self) -> str:
        """Of what follows the opening marker."""
        more = '(", " call)*' if self.parallel else ""
        body = f'"[" call {more} "]"' if self.format.is_list else "call"
        rules = [
            f"start: /[ \\n]/? {body}",
            "call: " + " | ".join(f"call{n}" for n in range(len(self._functions))),
        ]
        for number, (name, function) in enumerate(self._functions.items()):
            head = f'{{"name": {json.dumps(name)}, "{self.format.key}": '
            schema = function.get("parameters") or {"additionalProperties": False}
            if isinstance(schema, Mapping):
                schema = {**schema, "type": "object"}
            rule = json_rule(
                schema, f"the parameters of the tool {name!r}", lenient=not function.get("strict")
            )
            rules += [
                f'call{number}: {json.dumps(head)} arguments{number} "}}"',
                f"arguments{number}: {rule}",
            ]
        return "\n".join(rules)

    def calls_in(self, value: object) -> list[ToolCall]:
        """None at all, unless each part of a decoded JSON value is a call of one of the tools."""
        calls = []
        for each in value if isinstance(value, list) else [value]:
            name, arguments = (
                (each.get("name"), each.get(self.format.key)) if isinstance(each, dict) else (None, None)
            )
            if not (isinstance(name, str) and name in self._functions and isinstance(arguments, dict)):
                return []
            calls.append(ToolCall(name, arguments))
        return calls if self.parallel else calls[:1]


def _function(tool: object) -> Mapping[str, Any]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
        raise InputError(f"each of the tools must be as {example}, not {tool!r:.60}")
    return function
