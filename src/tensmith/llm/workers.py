"""Runs a model that is sharded over a session's workers."""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tensmith.api.compiling import Watch
from tensmith.api.model import Model
from tensmith.base.errors import ClosedError, ModelError, TensmithError, WorkerError
from tensmith.distributed import DRef, Group, ProcessSession, current_worker
from tensmith.distributed.tasks import keep_model
from tensmith.llm.backends import DecodeRequest
from tensmith.llm.checkpoint import Checkpoint
from tensmith.llm.programs import Variant, open_program, warn_of_loss, was_lost
from tensmith.llm.steps import KeyValueCache, streamed_bytes

# A round trip costs about a hundredth of this, and text still seems to flow.
_BURST_SECONDS = 0.05


class OnWorkers:
    """Each worker compiles its own shard, for its own CPU and into its own host's cache."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        variant: Variant,
        workers: int | Group,
        threads: int | None,
        watch: Watch,
    ) -> None:
        self._context_length = checkpoint.settings.context_length
        with ExitStack() as stack:
            if isinstance(workers, int):
                workers = stack.enter_context(ProcessSession(workers, threads=threads))
            self._group = workers
            opener = workers.call(
                _Opener, checkpoint.folder.absolute(), checkpoint.adapter_folder, variant, threads
            )
            self._model = workers.call(_Opener.open, opener, compiles=False)
            stack.callback(self._model.free)
            if not all(self._outcomes(opener)):
                with watch():
                    self._model = workers.call(_Opener.open, opener, compiles=True)
                    stack.callback(self._model.free)
                    self._outcomes(opener)
                if any(self._each(_Opener.was_lost, opener)):  # one shard may have pushed another out
                    warn_of_loss()
            self._owned = stack.pop_all()

    def weight_bytes(self) -> int:
        return sum(self._each(streamed_bytes, self._model))

    def new_cache(self) -> DRef:
        return self._group.call(KeyValueCache, self._model, self._context_length)

    def copy(self, source: DRef, target: DRef, count: int) -> None:
        self._group.call(KeyValueCache.copy_from, target, source, count)

    def run(
        self, cache: DRef, ids: Sequence[int], past: int, positions: int, length: int
    ) -> NDArray[np.float32]:
        return self._group.call(KeyValueCache.run, cache, ids, past, positions, length).numpy()

    def extend(
        self, cache: DRef, history: list[int], past: int, request: DecodeRequest, eager: bool
    ) -> list[int]:
        outcome = self._group.call(_burst, cache, history, past, request, 0 if eager else _BURST_SECONDS)
        ids: list[int] | TensmithError = outcome.value()
        if isinstance(ids, TensmithError):
            raise ids
        return ids

    def free(self, cache: DRef) -> None:
        cache.free()

    def close(self) -> None:
        with suppress(WorkerError):  # raised only once all is freed
            self._owned.close()
        with suppress(ClosedError, WorkerError):  # the end of a session frees its workers' models too
            self._group.sync()

    def _each(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        values = self._group.call(function, *arguments)
        return [values.value(worker) for worker in range(self._group.num_workers)]

    def _outcomes(self, opener: DRef) -> list[bool]:
        """Whether each worker has its program. A fault of the checkpoint is raised as it is on one worker."""
        errors, digests, opened = zip(*self._each(_Opener.outcome, opener))
        if error := next(filter(None, errors), None):
            raise error
        if len(set(digests)) > 1:
            raise ModelError("the workers found different checkpoints at the same path")
        return list(opened)


def _detached(error: TensmithError) -> TensmithError:
    """A copy for the controller to raise. The original's traceback would keep memory alive, in a cycle."""
    return copy.copy(error)


class _NotCachedError(Exception):
    pass


def _refuse_to_compile() -> NoReturn:
    raise _NotCachedError


class _Opener:
    """Opens a worker's shard in two steps, so that the controller knows if it must wait for a compile."""

    def __init__(self, folder: Path, adapter: Path | None, variant: Variant, threads: int | None) -> None:
        worker = current_worker()
        self._variant = replace(variant, rank=worker.rank, workers=worker.size)
        self._threads = threads or worker.threads
        self._error: TensmithError | None = None
        self._model: Model | None = None
        self._digest = ""
        try:
            self._checkpoint = Checkpoint(folder, adapter)
            self._digest = self._checkpoint.digest()
        except TensmithError as error:
            self._error = _detached(error)

    def open(self, compiles: bool) -> Model | None:
        if self._model is None and self._error is None:
            watch = nullcontext if compiles else _refuse_to_compile
            try:
                model = open_program(self._checkpoint, self._digest, self._variant, self._threads, watch)
                self._model = keep_model(model)
            except _NotCachedError:
                pass
            except TensmithError as error:
                self._error = _detached(error)
        return self._model

    def outcome(self) -> tuple[TensmithError | None, str, bool]:
        return self._error, self._digest, self._model is not None

    def was_lost(self) -> bool:
        return was_lost(self._checkpoint, self._digest, self._variant)


def _burst(
    cache: KeyValueCache, history: list[int], past: int, request: DecodeRequest, seconds: float
) -> list[int] | TensmithError:
    """Generate for about that long. The first worker chooses each id, and when to stop, for all."""
    worker, deadline, known = current_worker(), time.monotonic() + seconds, len(history)
    decision = np.zeros(2, np.int64)
    while True:
        logits, past = cache.run(history[past:], past, 1, len(history))[0], len(history)
        refusal = None
        if worker.rank == 0:
            try:
                decision[:] = request.sampler.choose(logits, history), time.monotonic() >= deadline
            except TensmithError as error:
                decision[:], refusal = (0, True), _detached(error)
        worker.broadcast(decision, decision)
        token, late = decision.tolist()
        history.append(token)
        if late or request.is_met(history):
            return refusal or history[known:]
