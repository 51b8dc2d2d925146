"""Text that arrives in pieces, for parsers that are generators and yield to wait for more."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from tensmith.llm.stopping import start_of_overlap

Result = TypeVar("Result")
Scan: TypeAlias = Generator[None, None, Result]
Write: TypeAlias = Callable[[str], object]


class ScanError(Exception):
    """The text has ended, or is not what was expected."""


class Scanner:
    def __init__(self) -> None:
        self.held, self.has_ended = "", False
        self.taken: list[str] = []  # since it was last cleared

    def skip_space(self) -> Scan[str]:
        """Gives the next character, which stays held."""
        while not (text := self.held.lstrip()):
            yield from self._more()
        self._drop(len(self.held) - len(text))
        return text[0]

    def comes(self, *options: str) -> Scan[str]:
        """The one that is next after any white space, or else nothing. It takes no text."""
        while True:
            text = self.held.lstrip()
            found = next((each for each in options if text.startswith(each)), "")
            if found or self.has_ended or not any(each.startswith(text) for each in options):
                return found
            yield

    def accept(self, *options: str) -> Scan[str]:
        if found := (yield from self.comes(*options)):
            self._drop(self.held.index(found) + len(found))
        return found

    def expect(self, *options: str) -> Scan[str]:
        if not (found := (yield from self.accept(*options))):
            raise ScanError
        return found

    def characters(self, count: int) -> Scan[str]:
        while len(self.held) < count:
            yield from self._more()
        return self._drop(count)

    def copy_until(self, markers: Sequence[str], write: Write, trims: bool = False) -> Scan[str]:
        """Writes text as soon as it is surely before every marker. Gives the first, which stays held.

        If it `trims`, white space before the marker is dropped.
        """
        while True:
            found = [(at, each) for each in markers if (at := self.held.find(each)) >= 0]
            end = min(found)[0] if found else len(self.held)
            if not (found or self.has_ended):
                end = min((start_of_overlap(self.held, each) for each in markers), default=end)
            text = self.held[:end].rstrip() if trims and (found or not self.has_ended) else self.held[:end]
            self._drop(end if found else len(text))
            if text:
                write(text)
            if found:
                return min(found)[1]
            yield from self._more()

    def copy_past(self, markers: Sequence[str], write: Write, trims: bool = False) -> Scan[str]:
        return self._drop(len((yield from self.copy_until(markers, write, trims))))

    def text_until(self, *markers: str) -> Scan[str]:
        pieces: list[str] = []
        yield from self.copy_until(markers, pieces.append)
        return "".join(pieces)

    def text_before(self, marker: str) -> Scan[str]:
        """Takes the marker too."""
        text = yield from self.text_until(marker)
        self._drop(len(marker))
        return text

    def _more(self) -> Scan[None]:
        if self.has_ended:
            raise ScanError
        yield

    def _drop(self, count: int) -> str:
        text, self.held = self.held[:count], self.held[count:]
        self.taken.append(text)
        return text
