"""Parts a reply into reasoning, content and calls of tools, as its text arrives."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from tensmith.llm.logprobs import TokenLogprob
from tensmith.llm.stopping import start_of_overlap
from tensmith.llm.tool_calls import ToolCall, Tools

THINK, END_THINK = "<think>", "</think>"
_BARE_CALL = '{"name"'


@dataclass
class Findings:
    """What a stream has learnt besides its items."""

    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)


class ReplyParser:
    """Each state takes what it can from the held text, and either names the next state or waits for more."""

    def __init__(
        self, findings: Findings, thinks: bool, tools: Tools | None, on_call: Callable[[str], None] | None
    ) -> None:
        """`on_call` is told when a call opens, and how much of it has been written."""
        self._findings, self._thinks, self._tools, self._on_call = findings, thinks, tools, on_call
        self._held = self._content = ""
        self._state: Callable[[], None] = self._start

    @property
    def is_done(self) -> bool:
        return bool(self._tools and self._findings.tool_calls and not self._tools.parallel)

    def add(self, text: str) -> str:
        """Takes one token's text, and gives the content that is now certain."""
        self._held += text
        self._findings.reasoning_tokens += self._state == self._reasoning
        state = None
        while state != self._state and not self.is_done:
            (state := self._state)()
        content, self._content = self._content, ""
        return content

    def flush(self) -> str:
        """A call that was cut short is content, so that nothing is lost."""
        if self._state == self._reasoning:
            self._findings.reasoning += self._held
        elif self._tools and self._state == self._call:
            return self._tools.format.opening + self._held
        elif not self.is_done and (self._held.strip() or not self._findings.tool_calls):
            return self._held
        return ""

    def _start(self) -> None:
        text = self._held.lstrip()
        if self._thinks and text.startswith(THINK):
            self._held, self._state = text.removeprefix(THINK), self._reasoning
        elif not (self._thinks and THINK.startswith(text)):
            self._state = self._first_words

    def _reasoning(self) -> None:
        text = self._held if self._findings.reasoning else self._held.lstrip()
        thought, ended, self._held = _up_to(END_THINK, text)
        self._findings.reasoning += thought
        if ended:
            self._state = self._after_reasoning

    def _after_reasoning(self) -> None:
        self._held = self._held.lstrip()
        if self._held:
            self._state = self._first_words

    def _first_words(self) -> None:
        text = self._held.lstrip()
        if not self._tools or self._tools.format.opening:
            self._state = self._words
        elif text.startswith(_BARE_CALL) or self._tools.is_required:
            self._held = text
            self._open_call()
        elif not _BARE_CALL.startswith(text):
            self._state = self._words

    def _words(self) -> None:
        if not (self._tools and self._tools.format.opening):
            self._content, self._held = self._content + self._held, ""
            return
        words, opened, self._held = _up_to(self._tools.format.opening, self._held)
        self._content += words
        if opened:
            self._open_call()

    def _open_call(self) -> None:
        assert self._on_call is not None
        self._state = self._call
        self._on_call(self._held)

    def _call(self) -> None:
        assert self._tools is not None
        try:
            value, end = json.JSONDecoder().raw_decode(text := self._held.lstrip())
        except (ValueError, RecursionError):
            return
        if calls := self._tools.calls_in(value):
            self._findings.tool_calls += calls
            self._held, self._state = text[end:], self._after_call
        else:
            self._content += self._tools.format.opening
            self._state = self._words

    def _after_call(self) -> None:
        assert self._tools is not None
        text, closing = self._held.lstrip(), self._tools.format.closing
        if text.startswith(closing) or not closing.startswith(text):
            self._held, self._state = text.removeprefix(closing), self._after_reasoning


def _up_to(marker: str, text: str) -> tuple[str, bool, str]:
    """What is surely before the marker and its white space, whether that has come, and the rest."""
    before, found, after = text.partition(marker)
    if found:
        return before.rstrip(), True, after
    certain = text[: start_of_overlap(text, marker)].rstrip()
    return certain, False, text[len(certain) :]
