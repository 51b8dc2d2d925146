"""The iterators that a language model returns."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypeVar

from tensmith.base.resources import Closeable
from tensmith.llm.detokenizing import Detokenizer
from tensmith.llm.stopping import StopStrings

if TYPE_CHECKING:
    from tensmith.llm.engine import Generation

Item = TypeVar("Item", covariant=True)
FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]


class Reader(Protocol[Item]):
    """Makes a stream's items of the ids. None is no item."""

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared."""

    def read(self, id: int, is_stop_id: bool) -> Item | None: ...

    def finish(self) -> Item | None: ...


class Stream(Iterator[Item], Closeable):
    """Yields text or token ids, and computes them only as they are asked for.

    Attributes:
        prompt_tokens: The length of the prompt.
        generated_tokens: How many tokens have been made, a stop token included.
        finish_reason: None until the end. Then "stop" for a stop token or string, "length" for `max_tokens`
            or a full context, "cancelled" for `close()` or Ctrl-C, or "error".
        prompt_seconds: The time from asking for the first item to the first token.
        decode_seconds: The time from the first token to the latest.
    """

    def __init__(
        self,
        generation: "Generation",
        prompt_tokens: int,
        limit: int,
        stop_ids: frozenset[int],
        reader: Reader[Item],
    ) -> None:
        self.prompt_tokens, self.generated_tokens = prompt_tokens, 0
        self.finish_reason: FinishReason | None = None
        self.prompt_seconds = self.decode_seconds = self._first_token_at = 0.0
        self._generation, self._limit, self._stop_ids, self._reader = generation, limit, stop_ids, reader
        self._last: Item | None = None  # what the reader held back until the end

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens were not computed again, thanks to an earlier stream."""
        return self._generation.cached_tokens

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding, which is 0 until the second token."""
        return (self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0

    def __next__(self) -> Item:
        try:
            while self.finish_reason is None:
                if (item := self._step()) is not None:
                    return item
        except BaseException as error:
            self._end("error" if isinstance(error, Exception) else "cancelled")
            raise
        item, self._last = self._last, None
        if item is None:
            raise StopIteration
        return item

    def close(self) -> None:
        """Stop early, and give the cache back to the model. Closing twice is harmless."""
        self._last = None
        self._end("cancelled")

    def _step(self) -> Item | None:
        id = self._next_id()
        item = None if id is None else self._reader.read(id, id in self._stop_ids)
        # The end comes with the last token, and not a call later, so that its cache is free at once.
        if id is None or id in self._stop_ids or self._reader.stopped or self.generated_tokens == self._limit:
            self._last = self._reader.finish()
            self._end("stop" if id in self._stop_ids or self._reader.stopped else "length")
        return item

    def _next_id(self) -> int | None:
        start = time.perf_counter()
        id = next(self._generation, None)
        now = time.perf_counter()
        if id is not None:
            if not self.generated_tokens:
                self.prompt_seconds, self._first_token_at = now - start, now
            self.generated_tokens += 1
            self.decode_seconds = now - self._first_token_at
        return id

    def _end(self, reason: FinishReason) -> None:
        self.finish_reason = self.finish_reason or reason  # another thread may have closed it meanwhile
        self._generation.close()


class TextReader:
    """Gives the text before any stop token or string, in pieces that are never empty."""

    def __init__(self, detokenizer: Detokenizer, stop_strings: tuple[str, ...]) -> None:
        self._detokenizer, self._stops = detokenizer, StopStrings(stop_strings)

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def read(self, id: int, is_stop_id: bool) -> str | None:
        return None if is_stop_id else self._stops.add(self._detokenizer.add(id)) or None

    def finish(self) -> str | None:
        if self.stopped:
            return None
        return self._stops.add(self._detokenizer.flush()) + self._stops.flush() or None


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
