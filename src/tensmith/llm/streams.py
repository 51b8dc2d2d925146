"""The iterators that a language model returns."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, TypeAlias

from tensmith.base.resources import Closeable
from tensmith.llm.logprobs import TokenLogprob
from tensmith.llm.readers import Item, Reader
from tensmith.llm.replies.tools import Findings, ToolCall

if TYPE_CHECKING:
    from tensmith.llm.engine import Generation

FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]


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
        findings: Findings,
    ) -> None:
        self.prompt_tokens, self.generated_tokens = prompt_tokens, 0
        self.finish_reason: FinishReason | None = None
        self.prompt_seconds = self.decode_seconds = self._first_token_at = 0.0
        self._generation, self._limit, self._stop_ids, self._reader = generation, limit, stop_ids, reader
        self._findings = findings
        self._last: Item | None = None  # what the reader held back until the end

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens were not computed again, thanks to an earlier stream."""
        return self._generation.cached_tokens

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding, which is 0 until the second token."""
        return (self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def logprobs(self) -> list[TokenLogprob]:
        """One for each token so far, if the option of that name was given."""
        return self._findings.logprobs

    @property
    def reasoning(self) -> str:
        """What the model has thought, where that is kept apart from the reply."""
        return self._findings.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that are complete."""
        return self._findings.tool_calls

    def __next__(self) -> Item:
        while (item := self._advance()) is None:
            pass
        return item

    def _advance(self) -> Item | None:
        """Make one token at most, which may give no item."""
        if self.finish_reason is None:
            try:
                return self._step()
            except BaseException as error:
                self._end("error" if isinstance(error, Exception) else "cancelled")
                raise
        item, self._last = self._last, None
        if item is None:
            raise StopIteration
        return item

    def close(self) -> None:
        """Stop early, and give its pages back to the model. Closing twice is harmless."""
        self._last = None
        self._end("cancelled")

    def _step(self) -> Item | None:
        id = self._next_id()
        item = None if id is None else self._reader.read(id, id in self._stop_ids)
        # The end comes with the last token, and not a call later, so that its pages are free at once.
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


class Follower:
    """Reads a stream token by token, where its own iterator waits for an item, and sees all that it finds."""

    def __init__(self, stream: Stream[str]) -> None:
        self.advance, self.findings = stream._advance, stream._findings
