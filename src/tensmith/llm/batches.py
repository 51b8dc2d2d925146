"""Decides what each step runs, and which sequences hold the cache's pages."""

from collections import deque
from collections.abc import Collection
from functools import partial
from typing import Any

from tensmith.llm.backends import Backend, DecodeRequest
from tensmith.llm.page_pool import PagePool, prefix_after
from tensmith.llm.prefixes import common_start, whole_pages
from tensmith.llm.steps import Chunk
from tensmith.llm.stores import CHUNK_TOKENS, RELEASED, Budget
from tensmith.runtime.pages import PAGE


class Sequence:
    """Its pages hold the first `computed` of its ids. A run writes only past those, except to a state."""

    def __init__(
        self, ids: list[int], request: DecodeRequest | None = None, scores_all: bool = False
    ) -> None:
        self.ids, self.request, self.scores_all = ids, request, scores_all  # one that does shares no pages
        self.tables: list[list[int]] = []  # one for each store, unless it is waiting
        self.computed, self.prefix = 0, b""  # the name of its full pages
        self.is_long = self.has_run = self.has_ended = False
        self.is_in_doubt = False  # whether a run may have changed its state without being counted
        self.cached_tokens = 0  # of its prompt
        self.prompt_pages, self.prompt_state = (len(ids) - 1) // PAGE, RELEASED  # whole ones, and the last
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
        return Chunk(self.ids[start : start + count], start, self.tables, rows, self.is_long)


class Batcher:
    """Earlier sequences come first. It is for one thread at a time, but `ended` is for any."""

    def __init__(self, backend: Backend, budgets: list[Budget], longest_short: int) -> None:
        self._backend, self._longest_short = backend, longest_short
        self._pools = [PagePool(each, partial(self._held, store)) for store, each in enumerate(budgets)]
        self._has_state = any(each.store.is_state for each in budgets)
        self.sequences: dict[Sequence, None] = {}
        self.ended: deque[Sequence] = deque()  # the garbage collector appends to this
        self.lacks_pages = False  # whether the last plan left a sequence waiting for some

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence] = None
        tables, prefix = self._whole_pages(sequence)
        start = len(tables[0]) * PAGE
        sequence.cached_tokens = (
            start + common_start(self._pools, prefix, sequence.reusable[start:][:PAGE])[0]
        )

    def held_pages(self) -> int:
        tables = (enumerate(each.tables) for each in self.sequences if not each.has_ended)
        return len({(store, page) for each in tables for store, table in each for page in table if page >= 0})

    def plan(self, asking: Collection[Sequence]) -> dict[Sequence, Chunk]:
        """Every token that can be decoded, and as much of the prompts as fits. Others wait for pages."""
        self.forget_ended()
        batch: dict[Sequence, Chunk] = {}
        room, self.lacks_pages = CHUNK_TOKENS, False
        for sequence in [each for each in self.sequences if each in asking]:
            is_decoding = sequence.tables and sequence.computed == len(sequence.ids) - 1
            if self._should_start_again(sequence):
                self.preempt(sequence)
            elif is_decoding and sequence.computed % PAGE:
                batch[sequence] = sequence.next_chunk(room)
                continue
            if not is_decoding and (not room or self._is_about_to_be_shared(sequence, batch)):
                continue
            if not (sequence.tables or self.lacks_pages):
                self._admit(sequence)
            chunk = sequence.next_chunk(room) if sequence.tables else None
            if not (chunk and self._grow_at_any_cost(sequence, chunk.past + len(chunk.ids))):
                self.lacks_pages = True
            elif chunk.ids:
                batch[sequence] = chunk
                room -= 0 if is_decoding and len(chunk.ids) == 1 else min(len(chunk.ids), room)
        for sequence in batch if self._has_state else ():
            self._put_in_doubt(sequence)
        return batch

    def grow(self, sequence: Sequence, end: int) -> bool:
        """For a run up to `end`. A store that keeps all takes the whole prompt, lest it start in vain."""
        return all(
            pool.grow(table, max(end, len(sequence.ids)) if pool.store.keeps_all else end)
            for pool, table in zip(self._pools, sequence.tables)
        )

    def advance(self, sequence: Sequence, count: int) -> None:
        """A run has ended, which computed this many more of its ids."""
        old, prefix, end = sequence.computed, sequence.prefix, sequence.computed + count
        for start in range(old // PAGE * PAGE, 0 if sequence.scores_all else end, PAGE):
            ids = sequence.ids[start : min(start + PAGE, end)]
            for pool, table in zip(self._pools, sequence.tables):
                pool.note(table[start // PAGE], prefix, ids)
            prefix = prefix_after(prefix, ids) if len(ids) == PAGE else prefix
        sequence.computed, sequence.prefix, sequence.has_run, sequence.is_in_doubt = end, prefix, True, False
        for pool, table in zip(self._pools, sequence.tables):
            for number in range(pool.store.first_needed(old), pool.store.first_needed(end)):
                if pool.store.is_state and number == sequence.prompt_pages - 1:
                    sequence.prompt_state = table[number]
                # A chat's next prompt may leave out the reply's reasoning, and so go on from that state.
                pool.touch([sequence.prompt_state if pool.store.is_state else RELEASED, table[number]])
                table[number] = RELEASED

    def preempt(self, sequence: Sequence) -> None:
        """Its pages keep their contents until they are needed, so it may find some again."""
        tables, sequence.tables = sequence.tables, []
        sequence.is_long, sequence.is_in_doubt = len(sequence.ids) > self._longest_short, False
        for pool, table in zip(self._pools, tables):
            pool.touch(table)

    def forget_ended(self) -> None:
        """Not during a step, which may be writing to their pages."""
        while self.ended:
            self.sequences.pop(sequence := self.ended.popleft(), None)
            for pool, table in zip(self._pools, sequence.tables):
                pool.touch(table)

    def _held(self, store: int) -> set[int]:
        return {page for each in self.sequences if each.tables for page in each.tables[store]} - {RELEASED}

    def _put_in_doubt(self, sequence: Sequence) -> None:
        """A run changes a state in place, so nobody may trust it until that run is known to have ended."""
        sequence.is_in_doubt = True
        for pool, table in zip(self._pools, sequence.tables):
            if pool.store.is_state:
                pool.forget(table[sequence.computed // PAGE])

    def _whole_pages(self, sequence: Sequence) -> tuple[list[list[int]], bytes]:
        root = b"long" if len(sequence.ids) > self._longest_short else b""
        return whole_pages(self._pools, root, sequence.reusable)

    def _should_start_again(self, sequence: Sequence) -> bool:
        """As when its keys turn at other frequencies now, or another sequence has computed its next page."""
        start = sequence.computed // PAGE * PAGE
        if sequence.is_in_doubt or sequence.is_long != (len(sequence.ids) > self._longest_short):
            return True
        if sequence.scores_all or not sequence.tables or start + PAGE >= len(sequence.ids) - 1:
            return False
        return common_start(self._pools, sequence.prefix, sequence.ids[start : start + PAGE])[0] == PAGE

    def _is_about_to_be_shared(self, sequence: Sequence, batch: dict[Sequence, Chunk]) -> bool:
        """Whether this step computes a page that `sequence` could take after it."""
        for other, chunk in batch.items():
            end = chunk.past // PAGE * PAGE + PAGE
            is_prompt = len(chunk.ids) > 1 and not (other.scores_all or sequence.scores_all)
            is_ahead = not sequence.tables or sequence.computed < end
            if is_prompt and is_ahead and end < len(sequence.ids) and other.ids[:end] == sequence.ids[:end]:
                return True
        return False

    def _admit(self, sequence: Sequence) -> None:
        tables, sequence.prefix = self._whole_pages(sequence)
        sequence.computed = start = len(tables[0]) * PAGE
        sequence.tables = tables
        if not self.grow(sequence, start + 1):
            sequence.tables = []
            return
        rest = sequence.reusable[start:][:PAGE]
        count, pages = common_start(self._pools, sequence.prefix, rest)  # only now, as growing evicts pages
        if count:
            sequence.is_in_doubt = True
            self._backend.copy(pages, [table[start // PAGE] for table in tables])
            sequence.computed, sequence.is_in_doubt = start + count, False
        if not sequence.has_run:
            sequence.cached_tokens = sequence.computed

    def _grow_at_any_cost(self, sequence: Sequence, end: int) -> bool:
        """The latest sequences pay."""
        while not self.grow(sequence, end):
            latest = next(each for each in reversed(self.sequences) if each.tables)
            if latest is sequence:
                return False
            self.preempt(latest)
        return True
