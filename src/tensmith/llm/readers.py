"""Makes a stream's items of its ids."""

from typing import TYPE_CHECKING, Protocol, TypeVar

from tensmith.llm.detokenizing import Detokenizer
from tensmith.llm.stopping import StopStrings

if TYPE_CHECKING:
    from tensmith.llm.grammars import Constrained
    from tensmith.llm.replies.parsers import ReplyParser

Item = TypeVar("Item", covariant=True)


class Reader(Protocol[Item]):
    """None is no item."""

    @property
    def stopped(self) -> bool:
        """Whether the text is over, as after a stop string."""

    def read(self, id: int, is_stop_id: bool) -> Item | None: ...

    def finish(self) -> Item | None: ...


class TextReader:
    """Gives the text before any stop token or string, in pieces that are never empty."""

    def __init__(self, detokenizer: Detokenizer, stop_strings: tuple[str, ...]) -> None:
        self._detokenizer, self._has_stops = detokenizer, bool(stop_strings)
        named = {id: name for id, name in detokenizer.hidden.items() if any(name in x for x in stop_strings)}
        # A special token has no text, so one that a string names becomes a surrogate, which no text holds.
        self._stand_ins = {id: chr(0xD800 + number % 0x800) for number, id in enumerate(named)}
        self._erasure = dict.fromkeys(map(ord, self._stand_ins.values()))
        spelled = list(stop_strings)
        for id in sorted(named, key=lambda id: -len(named[id])):
            spelled = [string.replace(named[id], self._stand_ins[id]) for string in spelled]
        self._stops = StopStrings([*{*stop_strings, *spelled}])

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def read(self, id: int, is_stop_id: bool) -> str | None:
        if is_stop_id:
            return None
        if not self._has_stops:
            return self._detokenizer.add(id) or None
        stand_in = self._stand_ins.get(id)
        text = self._detokenizer.flush() + stand_in if stand_in else self._detokenizer.add(id)
        return self._stops.add(text).translate(self._erasure) or None

    def finish(self) -> str | None:
        if self.stopped:
            return None
        return (self._stops.add(self._detokenizer.flush()) + self._stops.flush()).translate(
            self._erasure
        ) or None


class ReplyReader:
    """Gives a reply's content alone."""

    def __init__(self, text: TextReader, parser: "ReplyParser") -> None:
        self._text, self._parser = text, parser

    @property
    def stopped(self) -> bool:
        return self._text.stopped or self._parser.is_done

    def read(self, id: int, is_stop_id: bool) -> str | None:
        return self._parser.add(self._text.read(id, is_stop_id) or "") or None

    def finish(self) -> str | None:
        return self._parser.flush(self._text.finish() or "") or None


class UntilComplete(Reader[Item]):
    """Stops as soon as a grammar allows nothing more."""

    def __init__(self, reader: Reader[Item], constrained: "Constrained") -> None:
        self._reader, self._constrained = reader, constrained

    @property
    def stopped(self) -> bool:
        return self._reader.stopped or self._constrained.is_complete

    def read(self, id: int, is_stop_id: bool) -> Item | None:
        return self._reader.read(id, is_stop_id)

    def finish(self) -> Item | None:
        return self._reader.finish()


class IdReader:
    """Gives every id, the one that stops the stream included. It reads their `text` only for stop strings."""

    def __init__(self, text: TextReader | None) -> None:
        self._text = text

    @property
    def stopped(self) -> bool:
        return self._text is not None and self._text.stopped

    def read(self, id: int, is_stop_id: bool) -> int:
        if self._text is not None:
            self._text.read(id, is_stop_id)
        return id

    def finish(self) -> None:
        if self._text is not None:
            self._text.finish()
