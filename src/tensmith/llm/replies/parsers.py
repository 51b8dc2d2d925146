"""Parts a reply into reasoning, content and calls of tools, as its text arrives."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tensmith.llm.replies.calls import BARE_STARTS, CHANNEL, MESSAGE, CallSyntax
from tensmith.llm.replies.scanner import Scan, ScanError, Scanner
from tensmith.llm.replies.tools import Findings, Tools

END_MESSAGE = "<|end|>"


@dataclass(frozen=True)
class Thought:
    start: str
    closing: str
    cut_short: str  # what ends one that the prompt has begun
    is_hidden: bool = False  # whether the markers are special tokens, which a reply's text never shows
    label: str = ""  # which follows the first marker

    @property
    def opening(self) -> str:
        return self.start + self.label


@dataclass(frozen=True)
class Calling:
    syntax: CallSyntax
    tools: Tools
    on_open: Callable[[str], None]  # is told how much of the call has been written
    is_streamed: bool  # whether a call is given out from its name on, and so cannot turn into content


class ReplyParser:
    """For a reply that may begin with a thought, and has calls among its words."""

    def __init__(self, findings: Findings, thought: Thought | None, calling: Calling | None) -> None:
        self._findings, self._thought, self._calling = findings, thought, calling
        self._scanner, self._content, self._is_thinking = Scanner(), list[str](), False
        self._scan = self._reply()

    @property
    def is_done(self) -> bool:
        return bool(self._findings.tool_calls and self._calling and not self._calling.tools.parallel)

    def add(self, text: str) -> str:
        """Takes one token's text, and gives the content that is now certain."""
        self._scanner.held += text
        self._findings.reasoning_tokens += self._is_thinking
        return self._resume()

    def flush(self, text: str) -> str:
        self._scanner.held += text
        self._scanner.has_ended = True
        return self._resume()

    def _resume(self) -> str:
        with suppress(ScanError):  # the text has ended
            next(self._scan, None)
        content = "".join(self._content)
        self._content.clear()
        return content

    def _reply(self) -> Scan[None]:
        scanner, thought, calling = self._scanner, self._thought, self._calling
        if thought and (yield from scanner.accept(thought.opening)):
            yield from self._think(thought.closing)
        markers = [thought.opening] if thought and thought.is_hidden else []
        if calling and calling.syntax.opening:
            markers += [calling.syntax.opening, *calling.syntax.unmarked_starts(calling.tools)]
        elif calling and (calling.tools.is_required or (yield from scanner.comes(*BARE_STARTS))):
            scanner.held = scanner.held.lstrip()
            yield from self._call(calling)
        while not self.is_done:
            marker = yield from scanner.copy_past(
                markers, self._content.append, trims=bool(calling and markers)
            )
            if thought and marker == thought.opening:
                yield from self._think(thought.closing)
            elif calling:
                is_marked = marker == calling.syntax.opening
                scanner.held = scanner.held if is_marked else marker + scanner.held
                yield from self._call(calling, is_marked)

    def _think(self, closing: str) -> Scan[None]:
        self._is_thinking = True
        yield from self._scanner.skip_space()
        syntax = self._calling.syntax if self._calling else None
        ends = [closing, syntax.opening] if syntax and syntax.ends_thought else [closing]
        yield from self._scanner.copy_until(ends, self._add_reasoning, trims=True)
        yield from self._scanner.accept(closing)
        self._is_thinking = False
        yield from self._scanner.skip_space()

    def _add_reasoning(self, text: str) -> None:
        self._findings.reasoning += text

    def _call(self, calling: Calling, is_marked: bool = True) -> Scan[None]:
        """One that is cut short, or is no call after all, is content, so that nothing is lost."""
        scanner, syntax, texts = self._scanner, calling.syntax, self._findings.call_texts
        scanner.taken[:] = [syntax.opening] * is_marked
        calling.on_open(scanner.held)
        try:
            yield from syntax.read(scanner, calling.tools, self._findings)
        except ScanError:
            if not (calling.is_streamed and texts and not texts[-1].is_complete):
                self._content += scanner.taken
            elif scanner.has_ended:
                scanner.held = ""
            return
        if not self.is_done:
            if syntax.closing:
                yield from scanner.accept(syntax.closing)
            yield from scanner.skip_space()


class HarmonyParser(ReplyParser):
    """For gpt-oss, whose reply is a run of messages, each with a header that names its channel."""

    def _reply(self) -> Scan[None]:
        scanner, calling = self._scanner, self._calling
        if not (yield from scanner.comes("<|", "to=")):
            yield from scanner.copy_past([END_MESSAGE], self._content.append)
        has_spoken = False
        while not self.is_done:
            parts: list[str] = []
            marker = yield from scanner.copy_past(
                [MESSAGE, *([calling.syntax.opening] if calling else [])], parts.append
            )
            header = "".join(parts)
            channel = header.rpartition(CHANNEL)[2]
            if calling and marker != MESSAGE:
                yield from self._call(calling)
            elif channel.startswith("final") or (calling and channel.strip() == "commentary"):  # a preamble
                self._content.append("\n\n" * has_spoken)
                has_spoken = True
                yield from scanner.copy_past([END_MESSAGE], self._content.append)
            else:
                self._add_reasoning("\n\n" if self._findings.reasoning else "")
                yield from self._think(END_MESSAGE)
