"""The syntaxes of calls. Each has a grammar, and a reader, for what follows its opening marker."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from tensmith.llm.grammars import Rules, literal, require_valid
from tensmith.llm.replies.arguments import copy_parameters, copy_value
from tensmith.llm.replies.notations import RAW_QUOTE, GemmaNotation, PythonNotation, TagNotation
from tensmith.llm.replies.scanner import Scan, ScanError, Scanner
from tensmith.llm.replies.schemas import Parameters
from tensmith.llm.replies.tools import CallText, Findings, ToolCall, Tools

CHANNEL, MESSAGE, CONSTRAIN = "<|channel|>", "<|message|>", "<|constrain|>"
# Llama 3 has no marker, and begins a call in any of these ways.
BARE_STARTS = ('{"name"', '{"type": "function", "name"', '{\n    "type": "function",\n    "name"')


@dataclass(frozen=True)
class CallSyntax(ABC):
    opening: str  # with none, the call is the whole reply
    closing: str = ""
    is_list: bool = False  # whether brackets hold all the calls

    markers: ClassVar[tuple[str, ...]] = ()  # the special tokens within a call
    ends_thought: ClassVar[bool] = False  # whether the model may open a call without closing its thought
    _notation: ClassVar[type[PythonNotation] | None] = None  # or else JSON

    def grammar(self, rules: Rules, tools: Tools) -> str:
        options = (
            f"{self._head(rules, name)} {self._arguments(rules, parameters)} {self._tail()}"
            for name, parameters in tools.parameters.items()
        )
        call = rules.add(" | ".join(options))
        more = f'(", " {call})*' if tools.parallel else ""
        return rules.grammar(f'/[ \\n]/? "[" {call} {more} "]"' if self.is_list else f"/[ \\n]/? {call}")

    def read(self, scanner: Scanner, tools: Tools, findings: Findings) -> Scan[None]:
        """Leaves in `scanner.taken` only what is not part of a complete call."""
        is_list = self.is_list and (yield from scanner.accept("["))
        while True:
            name = (yield from self._read_name(scanner)).strip()
            if name not in tools.parameters:
                raise ScanError
            findings.call_texts.append(CallText(name))
            yield from self._read_arguments(scanner, tools.parameters[name], findings)
            findings.complete_call()
            scanner.taken.clear()
            if not (is_list and tools.parallel) or (yield from scanner.expect(",", "]")) == "]":
                return

    def spell(self, calls: Sequence[ToolCall]) -> str:
        """For a template that cannot."""
        raise NotImplementedError

    def unmarked_starts(self, tools: Tools) -> list[str]:
        """What begins a call though the model has left out the opening marker."""
        return []

    @abstractmethod
    def _head(self, rules: Rules, name: str) -> str: ...

    def _arguments(self, rules: Rules, parameters: Parameters) -> str:
        if self._notation is None:
            return rules.add(parameters.json_rule())
        require_valid(f"start: {parameters.json_rule()}", parameters.name)
        return self._notation(rules, parameters).arguments()

    def _tail(self) -> str:
        return ""

    @abstractmethod
    def _read_name(self, scanner: Scanner) -> Scan[str]: ...

    def _read_arguments(self, scanner: Scanner, parameters: Parameters, findings: Findings) -> Scan[None]:
        return copy_value(scanner, findings.add_arguments)


@dataclass(frozen=True)
class JsonCalls(CallSyntax):
    """`{"name": "f", "arguments": {"a": 1}}`"""

    key: str = "arguments"

    def spell(self, calls: Sequence[ToolCall]) -> str:
        objects = [{"name": call.name, self.key: call.arguments} for call in calls]
        if self.is_list:
            return self.opening + json.dumps(objects, ensure_ascii=False) + self.closing
        spelled = (f"{self.opening}\n{json.dumps(x, ensure_ascii=False)}\n{self.closing}" for x in objects)
        return "\n".join(each.strip() for each in spelled)

    def _head(self, rules: Rules, name: str) -> str:
        start = rules.add(" | ".join(map(literal, BARE_STARTS[:1] if self.opening else BARE_STARTS)))
        return f"{start} " + literal(f': {json.dumps(name)}, "{self.key}": ')

    def _tail(self) -> str:
        return '"}"'

    def _read_name(self, scanner: Scanner) -> Scan[str]:
        yield from scanner.expect("{")
        yield from scanner.accept('"type": "function",')
        for part in ('"name"', ":"):
            yield from scanner.expect(part)
        pieces: list[str] = []
        yield from copy_value(scanner, pieces.append)
        for part in (",", f'"{self.key}"', ":"):
            yield from scanner.expect(part)
        try:
            return str(json.loads("".join(pieces)))
        except (ValueError, RecursionError):
            raise ScanError from None

    def _read_arguments(self, scanner: Scanner, parameters: Parameters, findings: Findings) -> Scan[None]:
        yield from copy_value(scanner, findings.add_arguments)
        yield from scanner.expect("}")


class MistralCalls(CallSyntax):
    """`f[ARGS]{"a": 1}`, where Mistral Small 3.2 has `[CALL_ID]` and an id after the name."""

    markers = ("[CALL_ID]", "[ARGS]")

    def _head(self, rules: Rules, name: str) -> str:
        id, arguments = map(rules.marker, self.markers)
        return f"{literal(name)} ({id} /[a-zA-Z0-9]{{9}}/)? {arguments}"

    def _read_name(self, scanner: Scanner) -> Scan[str]:
        return (yield from scanner.text_before("[ARGS]")).partition("[CALL_ID]")[0]


class PythonCalls(CallSyntax):
    """`f(a=1)`"""

    _notation = PythonNotation

    def spell(self, calls: Sequence[ToolCall]) -> str:
        def one(call: ToolCall) -> str:
            values = {
                key: str(value)
                if value is None or isinstance(value, bool)
                else json.dumps(value, ensure_ascii=False)
                for key, value in call.arguments.items()
            }
            return f"{call.name}({', '.join(f'{key}={value}' for key, value in values.items())})"

        return f"{self.opening}[{', '.join(map(one, calls))}]{self.closing}"

    def _head(self, rules: Rules, name: str) -> str:
        return literal(name)

    def _read_name(self, scanner: Scanner) -> Scan[str]:
        return scanner.text_until("(")


class GemmaCalls(CallSyntax):
    """`call:f{a:1}`"""

    markers, _notation = (RAW_QUOTE,), GemmaNotation

    def _head(self, rules: Rules, name: str) -> str:
        return literal(f"call:{name}")

    def _read_name(self, scanner: Scanner) -> Scan[str]:
        yield from scanner.expect("call:")
        return (yield from scanner.text_until("{"))


class TagCalls(CallSyntax):
    """`<function=f><parameter=a>1</parameter></function>`, with a line break after each part."""

    ends_thought, _notation = True, TagNotation

    def unmarked_starts(self, tools: Tools) -> list[str]:
        """Qwen3-Coder often does."""
        return [f"<function={name}>" for name in tools.parameters]

    def _head(self, rules: Rules, name: str) -> str:
        return literal(f"<function={name}>\n")

    def _tail(self) -> str:
        return literal("</function>\n")

    def _read_name(self, scanner: Scanner) -> Scan[str]:
        yield from scanner.expect("<function=")
        return (yield from scanner.text_before(">"))

    def _read_arguments(self, scanner: Scanner, parameters: Parameters, findings: Findings) -> Scan[None]:
        return copy_parameters(scanner, findings.add_arguments, "</function>", parameters)


class HarmonyCalls(CallSyntax):
    """` to=functions.f <|constrain|>json<|message|>{"a": 1}`. The channel comes before the name, or after."""

    markers = (CHANNEL, CONSTRAIN, MESSAGE)

    def _head(self, rules: Rules, name: str) -> str:
        channel, constrain, message = map(rules.marker, self.markers)
        kind = f'" "? ({constrain} "json")? | " json"'
        rest = rules.add(f'({channel} ("commentary" | "analysis"))? ({kind}) {message}')
        return f"{literal(f'=functions.{name}')} {rest}"

    def _read_name(self, scanner: Scanner) -> Scan[str]:
        yield from scanner.expect("=functions.")
        name = yield from scanner.text_until(" ", *self.markers)
        yield from scanner.text_before(MESSAGE)
        return name
