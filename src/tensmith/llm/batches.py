"""Decides what each step runs, and which sequences hold the cache's pages."""

from collections import deque
from collections.abc import Collection
from typing import Any

from tensmith.llm.backends import Backend, DecodeRequest
from tensmith.llm.page_pool import PagePool, prefix_after
from tensmith.llm.steps import Chunk
from tensmith.runtime.pages import PAGE

CHUNK_TOKENS = 256  # of prompts, in one step


class Sequence:
    """Its pages hold the first `computed` of its ids. A run writes only past those."""

    def __init__(
        self, ids: list[int], request: DecodeRequest | None = None, scores_all: bool = False
    ) -> None:
        self.ids, self.request, self.scores_all = ids, request, scores_all  # one that does shares no pages
        self.table: list[int] = []
        self.computed, self.prefix = 0, b""  # the name of its full pages
        self.is_long = self.has_run = self.has_ended = False
        self.cached_tokens = 0  # of its prompt
        self.scored = 0  # how far it has had logits
        self.thread = 0  # that last asked for it
        self.answered_at = 0.0  # when it last stopped asking
        self.result: Any = None

    @property
    def reusable(self) -> list[int]:
        """The ids that it may find in the cache. The last must run, since it gives the logits."""
        return [] if self.scores_all else self.ids[:-1]

    def next_chunk(self, room: int) -> Chunk:
        """A prompt's chunks are as even as they can be. A last id needs no `room`."""
        start, left = self.computed, len(self.ids) - self.computed
        count = 1 if left == 1 else min(-(left // (-left // CHUNK_TOKENS)), room)
        rows = max(start + count - max(self.scored, start), 0) if self.scores_all else int(count == left)
        return Chunk(self.ids[start : start + count], start, self.table, rows, self.is_long)


class Batcher:
    """Earlier sequences come first. It is for one thread at a time, but `ended` is for any."""

    def __init__(self, backend: Backend, capacity: int, most_idle: int, longest_short: int) -> None:
        self._backend, self._longest_short = backend, longest_short
        self.pool = PagePool(capacity, most_idle, self.held)
        self.sequences: dict[Sequence, None] = {}
        self.ended: deque[Sequence] = deque()  # the garbage collector appends to this
        self.lacks_pages = False  # whether the last plan left a sequence waiting for some

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence] = None
        table, prefix = self._whole_pages(sequence)
        start = len(table) * PAGE
        sequence.cached_tokens = start + self.pool.best_after(prefix, sequence.reusable[start:][:PAGE])[0]

    def held(self) -> set[int]:
        return {page for sequence in self.sequences for page in sequence.table}

    def plan(self, asking: Collection[Sequence]) -> dict[Sequence, Chunk]:
        """Every token that can be decoded, and as much of the prompts as fits. Others wait for pages."""
        self.forget_ended()
        batch: dict[Sequence, Chunk] = {}
        room, self.lacks_pages = CHUNK_TOKENS, False
        for sequence in [each for each in self.sequences if each in asking]:
            is_decoding = sequence.table and sequence.computed == len(sequence.ids) - 1
            if self._should_start_again(sequence):
                self.preempt(sequence)
            elif is_decoding and sequence.computed < len(sequence.table) * PAGE:
                batch[sequence] = sequence.next_chunk(room)
                continue
            if not is_decoding and (not room or self._is_about_to_be_shared(sequence, batch)):
                continue
            if not (sequence.table or self.lacks_pages):
                self._admit(sequence)
            if not (sequence.table and self._grow(sequence)):
                self.lacks_pages = True
            elif (chunk := sequence.next_chunk(room)).ids:
                batch[sequence] = chunk
                room -= 0 if is_decoding and len(chunk.ids) == 1 else min(len(chunk.ids), room)
        return batch

    def advance(self, sequence: Sequence, count: int) -> None:
        """A run has ended, which computed this many more of its ids."""
        first, prefix, end = sequence.computed // PAGE * PAGE, sequence.prefix, sequence.computed + count
        for start in range(first, 0 if sequence.scores_all else end, PAGE):
            ids = sequence.ids[start : min(start + PAGE, end)]
            self.pool.note(sequence.table[start // PAGE], prefix, ids)
            prefix = prefix_after(prefix, ids) if len(ids) == PAGE else prefix
        sequence.computed, sequence.prefix, sequence.has_run = end, prefix, True

    def preempt(self, sequence: Sequence) -> None:
        """Its pages keep their contents until they are needed, so it may find some again."""
        table, sequence.table = sequence.table, []
        sequence.is_long = len(sequence.ids) > self._longest_short
        self.pool.touch(table)

    def forget_ended(self) -> None:
        """Not during a step, which may be writing to their pages."""
        while self.ended:
            self.sequences.pop(sequence := self.ended.popleft(), None)
            self.pool.touch(sequence.table)

    def _whole_pages(self, sequence: Sequence) -> tuple[list[int], bytes]:
        root = b"long" if len(sequence.ids) > self._longest_short else b""
        return self.pool.whole_pages(root, sequence.reusable)

    def _should_start_again(self, sequence: Sequence) -> bool:
        """If all its keys turn at other frequencies now, or another sequence has computed its next page."""
        start = sequence.computed // PAGE * PAGE
        if sequence.is_long != (len(sequence.ids) > self._longest_short):
            return True
        if sequence.scores_all or not sequence.table or start + PAGE >= len(sequence.ids) - 1:
            return False
        return self.pool.best_after(sequence.prefix, sequence.ids[start : start + PAGE])[0] == PAGE

    def _is_about_to_be_shared(self, sequence: Sequence, batch: dict[Sequence, Chunk]) -> bool:
        """Whether this step computes a page that `sequence` could take after it."""
        for other, chunk in batch.items():
            end = chunk.past // PAGE * PAGE + PAGE
            is_prompt = len(chunk.ids) > 1 and not (other.scores_all or sequence.scores_all)
            is_ahead = not sequence.table or sequence.computed < end
            if is_prompt and is_ahead and end < len(sequence.ids) and other.ids[:end] == sequence.ids[:end]:
                return True
        return False

    def _admit(self, sequence: Sequence) -> None:
        table, sequence.prefix = self._whole_pages(sequence)
        sequence.computed = start = len(table) * PAGE
        sequence.table = table
        if not self.pool.grow(table, len(sequence.ids)):
            sequence.table = []
            return
        rest = sequence.reusable[start:][:PAGE]
        count, page = self.pool.best_after(sequence.prefix, rest)  # only now, since growing evicts pages
        if count:
            self._backend.copy(page, table[start // PAGE])
            sequence.computed += count
        if not sequence.has_run:
            sequence.cached_tokens = sequence.computed

    def _grow(self, sequence: Sequence) -> bool:
        """For its next token, at the cost of the latest sequences."""
        while not self.pool.grow(sequence.table, len(sequence.ids)):
            latest = next(each for each in reversed(self.sequences) if each.table)
            if latest is sequence:
                return False
            self.preempt(latest)
        return True
