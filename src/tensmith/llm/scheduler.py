"""Continuous batching. Whichever thread finds no step running leads the next, for all who are asking.

So one stream alone involves no other thread, and nothing is computed that nobody has asked for.
"""

import threading
import time
from dataclasses import replace
from typing import Any

from tensmith.base.errors import ClosedError
from tensmith.llm.backends import Backend
from tensmith.llm.batches import Batcher, Sequence
from tensmith.llm.steps import Chunk
from tensmith.llm.stores import Budget

_LINGERING, _LONGEST_LINGER = 0.5, 0.02  # a share of the last step's time, and seconds
_PATIENCE_SECONDS = 0.2  # with a stream that holds pages and is not being read
_POLL_SECONDS = 0.005  # for pages, since a stream that ends wakes nobody


class Scheduler:
    def __init__(self, backend: Backend, budgets: list[Budget], longest_short: int) -> None:
        self._backend, self._longest_short = backend, longest_short
        self._batcher = Batcher(backend, budgets, longest_short)
        self._lock = threading.RLock()
        self._stepped, self._asked = threading.Condition(self._lock), threading.Condition(self._lock)
        self._asking: set[Sequence] = set()
        self._leader: Sequence | None = None
        self._served: list[Sequence] = []  # by the last step, and so likely to ask again at once
        self._step_seconds = 0.0
        self.is_closed = False

    def add(self, sequence: Sequence) -> None:
        with self._lock:
            if self._leader is None:
                self._batcher.forget_ended()
            self._batcher.add(sequence)

    def end(self, sequence: Sequence) -> None:
        """It takes no lock, since the garbage collector may call it."""
        sequence.has_ended = True
        self._batcher.ended.append(sequence)

    def held_pages(self) -> int:
        with self._lock:
            return self._batcher.held_pages()

    def result(self, sequence: Sequence) -> Any:
        """Its next logits, or a list of ids that the back end has added to it, or None if it has ended."""
        try:
            with self._lock:
                sequence.thread, sequence.result = threading.get_ident(), None
                self._asking.add(sequence)
                self._asked.notify()
            while True:
                with self._lock:
                    self._resign(sequence)
                    self._stepped.wait_for(lambda: self._leader is None or sequence.result is not None)
                    if sequence.result is not None or sequence.has_ended:
                        result, sequence.result = sequence.result, None
                        return result
                    self._leader = sequence
                    batch = self._next_batch()
                if batch:
                    self._step(batch)
        finally:
            with self._lock:
                self._answered(sequence)
                self._resign(sequence)

    def _answered(self, sequence: Sequence) -> None:
        self._asking.discard(sequence)
        sequence.answered_at = time.monotonic()

    def _resign(self, sequence: Sequence) -> None:
        if self._leader is sequence:
            self._leader = None
            self._stepped.notify_all()

    def _next_batch(self) -> dict[Sequence, Chunk]:
        def all_ask(sequences: list[Sequence]) -> bool:
            me = threading.get_ident()
            return all(each in self._asking or each.has_ended or each.thread == me for each in sequences)

        if not self._asking.issuperset(self._served):
            linger = min(self._step_seconds * _LINGERING, _LONGEST_LINGER)
            self._asked.wait_for(lambda: all_ask(self._served), linger)
        self._served = []
        if self.is_closed:
            raise ClosedError("the model is closed")
        batch = self._batcher.plan(self._asking)
        if self._batcher.lacks_pages:
            self._make_room(is_stuck=not batch)
        return batch

    def _make_room(self, is_stuck: bool) -> None:
        """Streams that are not being read give up their pages. This thread's own cannot be while it waits."""
        me, now = threading.get_ident(), time.monotonic()
        holders = [each for each in self._batcher.sequences if each.tables and each not in self._asking]
        unread = [
            each
            for each in holders
            if now - each.answered_at > _PATIENCE_SECONDS or (is_stuck and each.thread == me)
        ]
        for each in unread:
            self._batcher.preempt(each)
        if is_stuck and not unread:
            self._asked.wait(_POLL_SECONDS)

    def _step(self, batch: dict[Sequence, Chunk]) -> None:
        if len(batch) == 1 and self._burst(*next(iter(batch.items()))):
            return
        start = time.perf_counter()
        logits, first = self._backend.run(list(batch.values())), 0
        with self._lock:
            self._step_seconds = time.perf_counter() - start
            for sequence, chunk in batch.items():
                # A sequence is told first: if Ctrl-C comes between, it only computes some ids again.
                if chunk.rows:
                    self._answered(sequence)
                    sequence.result, first = logits[first : first + chunk.rows], first + chunk.rows
                    sequence.scored = chunk.past + len(chunk.ids)
                    self._served.append(sequence)
                self._batcher.advance(sequence, len(chunk.ids))

    def _burst(self, sequence: Sequence, chunk: Chunk) -> bool:
        """Only for a sequence that is alone, and has had its first token."""
        request, known = sequence.request, len(sequence.ids)
        if not (self._backend.longest_burst and request and sequence.scored and chunk.rows):
            return False
        end = min(request.end, known + self._backend.longest_burst)
        end = end if sequence.is_long else min(end, self._longest_short + 1)
        with self._lock:
            if self._asking != {sequence} or not self._batcher.grow(sequence, end - 1):
                return False
        chosen = self._backend.burst(chunk, sequence.ids, replace(request, end=end))
        with self._lock:
            self._answered(sequence)
            sequence.ids += chosen
            sequence.result = chosen
            self._batcher.advance(sequence, len(sequence.ids) - 1 - chunk.past)
        return True
