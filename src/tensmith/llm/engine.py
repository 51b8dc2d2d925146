"""Generates ids from ids: checks prompts, cuts them into chunks, and lends caches to streams."""

import itertools
import operator
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensmith.api.compiling import Watch
from tensmith.api.options import checked_options
from tensmith.base.errors import ClosedError, InputError, TensmithError, UnsupportedError, WorkerError
from tensmith.base.numbers import checked_count
from tensmith.base.resources import close_all
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.backends import Backend, DecodeRequest, InProcess
from tensmith.llm.checkpoint import Checkpoint
from tensmith.llm.programs import Variant, open_program, warn_of_loss, was_lost
from tensmith.llm.sampling import Chooser
from tensmith.llm.sharding import require_enough_to_share
from tensmith.runtime.cpu.pool import checked_threads

if TYPE_CHECKING:
    from tensmith.distributed import Group

WEIGHTS = ("native", "int8", "int4")
CHUNK_TOKENS = 256
_MOST_IDLE_CACHES = 4
_MOST_FORGOTTEN = 32  # tokens of an idle cache that a prompt may overwrite


def open_engine(
    folder: Path,
    *,
    adapter: Path | None = None,
    weights: str = "native",
    workers: "int | Group" = 1,
    threads: int | None = None,
    precision: str = "exact",
    watch: Watch = nullcontext,
) -> "Engine":
    """`threads` is for each worker. `watch` is entered only to really compile."""
    if not isinstance(weights, str) or weights not in WEIGHTS:
        raise UnsupportedError(f"weights {weights!r} are not supported; choose 'native', 'int8' or 'int4'")
    checked_options(None, "host", precision)
    threads = checked_threads(threads)
    if not hasattr(workers, "num_workers"):
        workers = checked_count(workers, "workers, unless it is a session,", 1)
    checkpoint, variant = Checkpoint(folder, adapter), Variant(weights, precision)
    settings = checkpoint.settings
    if workers == 1:
        digest = checkpoint.digest()
        model = open_program(checkpoint, digest, variant, threads, watch)
        if was_lost(checkpoint, digest, variant):
            warn_of_loss()
        return Engine(settings, InProcess(model, settings.context_length))
    from tensmith.llm.workers import OnWorkers  # one worker starts sooner without sessions

    require_enough_to_share(settings, workers if isinstance(workers, int) else workers.num_workers)
    return Engine(settings, OnWorkers(checkpoint, variant, workers, threads, watch))


class _Sequence:
    """A cache, and the ids that it is known to hold.

    A run writes only past them, and they grow only once it has ended, so an interrupted run spoils nothing.
    """

    def __init__(self, cache: Any) -> None:
        self.cache = cache
        self.ids: list[int] = []
        self.is_long = False  # whether its keys were turned for a sequence past `Settings.longest_short`

    def shared_with(self, prompt: Sequence[int]) -> int:
        differences = (place for place, (ours, theirs) in enumerate(zip(self.ids, prompt)) if ours != theirs)
        return next(differences, min(len(self.ids), len(prompt)))


class Engine:
    """Any number of threads may use it."""

    def __init__(self, settings: Settings, backend: Backend) -> None:
        self.context_length, self.vocabulary_size = settings.context_length, settings.vocabulary
        self._backend, self._longest_short = backend, settings.longest_short or settings.context_length
        self._lock = threading.Lock()
        self._closed = False
        self._sequences: weakref.WeakSet[_Sequence] = weakref.WeakSet()
        # The garbage collector appends to this, on any thread and without the lock.
        self._idle: deque[_Sequence] = deque(maxlen=_MOST_IDLE_CACHES)

    @cached_property
    def weight_bytes(self) -> int:
        """What one decoded token streams, over all workers."""
        self.require_open()
        return self._backend.weight_bytes()

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """`[tokens, vocabulary]`. It uses a cache of its own, and leaves those of earlier prompts alone."""
        tokens = self.checked_ids(ids)
        result = np.empty((len(tokens), self.vocabulary_size), np.float32)
        for chunk, logits in self.logits_by_chunk(tokens):
            result[chunk] = logits
        return result

    def logits_by_chunk(self, tokens: list[int]) -> Iterator[tuple[slice, NDArray[np.float32]]]:
        with self._lock:
            sequence = self._new_sequence()
        try:
            for chunk in _chunks(0, len(tokens)):
                positions = chunk.stop - chunk.start
                yield (
                    chunk,
                    self._backend.run(sequence.cache, tokens[chunk], chunk.start, positions, len(tokens)),
                )
        finally:
            self._backend.free(sequence.cache)

    def generate(
        self,
        prompt: Sequence[int],
        sampler: Chooser,
        limit: int,
        stop_ids: frozenset[int],
        has_state: bool = False,
    ) -> "Generation":
        """A sampler that `has_state` is called in this process, and only as each id is asked for."""
        history = self.checked_ids(prompt)
        request = DecodeRequest(sampler, stop_ids, min(len(history) + limit, self.context_length))
        sequence = self._borrow(history)
        return Generation(self, sequence, self._ids(sequence, history, request, has_state))

    def close(self) -> None:
        """Free the caches, the weights and the workers. Streams that are open then raise `ClosedError`."""
        with self._lock:
            self._closed = True
            caches = [sequence.cache for sequence in self._sequences]
            self._idle.clear()
        close_all([*(partial(self._backend.free, cache) for cache in caches), self._backend.close])

    def require_open(self) -> None:
        if self._closed:
            raise ClosedError("the model is closed")

    def _ids(
        self, sequence: _Sequence, history: list[int], request: DecodeRequest, has_state: bool
    ) -> Iterator[int]:
        if len(history) <= self._longest_short < request.end - 1:
            yield from self._ids(sequence, history, replace(request, end=self._longest_short + 1), has_state)
            if request.is_met(history):
                return
            sequence.ids.clear()  # all its keys now turn at other frequencies
        if len(history) >= request.end:
            return
        sequence.is_long = len(history) > self._longest_short
        for chunk in _chunks(len(sequence.ids), len(history))[:-1]:
            self._backend.run(sequence.cache, history[chunk], chunk.start, 0, len(history))
            sequence.ids += history[chunk]
        first = True
        while first or not request.is_met(history):
            past = len(sequence.ids)
            if has_state:
                [logits] = self._backend.run(sequence.cache, history[past:], past, 1, len(history))
                chosen = [request.sampler.choose(logits, history)]
            else:
                chosen = self._backend.extend(sequence.cache, history, past, request, first)
            history += chosen
            sequence.ids += history[past:-1]
            first = False
            yield from chosen

    def _borrow(self, prompt: Sequence[int]) -> _Sequence:
        """A cache with as much of `prompt` as any idle one has, less the id that gives the logits."""

        def usable(sequence: _Sequence) -> int:
            is_alike = sequence.is_long == (len(prompt) > self._longest_short)
            return min(sequence.shared_with(prompt), len(prompt) - 1) if is_alike else 0

        with self._lock:
            self.require_open()
            if not (idle := self._idle.copy()):
                return self._new_sequence()
            best = max(idle, key=usable)
            if len(best.ids) - (count := usable(best)) > min(count, _MOST_FORGOTTEN):
                # It is another conversation's, which may go on.
                sequence = self._new_sequence()
                if count:
                    self._backend.copy(best.cache, sequence.cache, count)
                sequence.ids, sequence.is_long = best.ids[:count], best.is_long
                return sequence
            with suppress(ValueError):  # it has just been pushed out
                self._idle.remove(best)
            del best.ids[count:]
            return best

    def _new_sequence(self) -> _Sequence:
        self.require_open()
        self._sequences.add(sequence := _Sequence(self._backend.new_cache()))
        return sequence

    def checked_ids(self, ids: Any) -> list[int]:
        self.require_open()
        try:
            if isinstance(ids, str | bytes | set | frozenset | dict):
                raise TypeError(f"they are a {type(ids).__name__}")
            tokens = [_integer(each) for each in ids]
        except TypeError as error:
            raise InputError(f"token ids must be a flat sequence of integers: {error}") from None
        if not tokens:
            raise InputError("the prompt is empty: it needs at least one token")
        if len(tokens) > self.context_length:
            raise InputError(
                f"the prompt has {len(tokens)} tokens, past the context length of {self.context_length}"
            )
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocabulary_size:
                raise InputError(
                    f"token id {token} is outside the vocabulary, 0 to {self.vocabulary_size - 1}"
                )
        return tokens


class Generation(Iterator[int]):
    """Ids, computed as they are asked for. Its cache goes back to the engine when it ends or is dropped."""

    def __init__(self, engine: Engine, sequence: _Sequence, ids: Iterator[int]) -> None:
        self.cached_tokens = len(sequence.ids)  # of the prompt, that need not be computed again
        self._engine, self._ids = engine, ids
        self._lock = threading.RLock()  # the cache must not be lent again while a step is writing to it
        self._give_back = weakref.finalize(self, engine._idle.append, sequence)

    def __next__(self) -> int:
        with self._lock:
            try:
                if self._give_back.alive:
                    self._engine.require_open()
                return next(self._ids)
            except BaseException as error:
                if isinstance(error, WorkerError):  # the workers may not even have made the cache
                    self._give_back.detach()
                self.close()
                if isinstance(error, TensmithError):  # whatever failed, it may be because of this
                    self._engine.require_open()
                raise

    def close(self) -> None:
        with self._lock:
            self._ids = iter(())
            self._give_back()


def _integer(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError(f"{value} is not one")
    return operator.index(value)


def _chunks(start: int, stop: int) -> list[slice]:
    """As even as they can be, since every chunk streams all the weights."""
    count = -((start - stop) // CHUNK_TOKENS)
    cuts = [start + (stop - start) * index // count for index in range(count + 1)]
    return [slice(*pair) for pair in itertools.pairwise(cuts)]
