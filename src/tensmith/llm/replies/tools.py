"""The tools that a chat offers, and the calls that a reply makes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensmith.base.errors import InputError
from tensmith.llm.json_values import plain
from tensmith.llm.logprobs import TokenLogprob
from tensmith.llm.replies.scanner import ScanError
from tensmith.llm.replies.schemas import Parameters


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass
class CallText:
    """A call whose name is known, with its arguments so far, in JSON."""

    name: str
    arguments: str = ""
    is_complete: bool = False


@dataclass
class Findings:
    """What a stream has learnt besides its items."""

    reasoning: str = ""
    reasoning_tokens: int = 0
    call_texts: list[CallText] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    def add_arguments(self, text: str) -> None:
        self.call_texts[-1].arguments += text

    def complete_call(self) -> None:
        call = self.call_texts[-1]
        try:
            arguments = json.loads(call.arguments)
        except (ValueError, RecursionError):
            raise ScanError from None
        if not isinstance(arguments, dict):
            raise ScanError
        self.tool_calls.append(ToolCall(call.name, arguments))
        call.is_complete = True


class Tools:
    """`given` is as in OpenAI's interface. `choice` is "auto", "required" or the name of one."""

    def __init__(self, given: object, choice: object, parallel: bool) -> None:
        if not isinstance(given, Sequence) or isinstance(given, str):
            raise InputError(f"tools must be a list, not {given!r:.60}")
        self.parameters = dict(map(_function, given))
        if len(self.parameters) < len(given):
            raise InputError("two of the tools have the same name")
        if choice not in ("auto", "required"):
            if not isinstance(choice, str) or choice not in self.parameters:
                raise InputError(
                    f"tool_choice must be auto, required, none or a tool's name, not {choice!r:.60}"
                )
            self.parameters, parallel = {choice: self.parameters[choice]}, False
        self.is_required, self.parallel = choice != "auto", parallel


def _function(tool: object) -> tuple[str, Parameters]:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
        example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
        raise InputError(f"each of the tools must be as {example}, not {tool!r:.60}")
    title = f"the parameters of the tool {name!r}"
    schema = plain(function.get("parameters") or {"additionalProperties": False}, title)
    if not isinstance(schema, dict):
        raise InputError(f"{title} must be a JSON schema, as a dict, not {schema!r:.60}")
    return name, Parameters(schema | {"type": "object"}, title, bool(function.get("strict")))
