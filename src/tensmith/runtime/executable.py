"""A loaded artifact that any number of threads may run."""

import os
import threading
import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO, Self

from numpy.typing import NDArray

from tensmith.base.errors import ClosedError, TensmithError
from tensmith.base.host import require_supported_host
from tensmith.base.resources import Resource, close_all
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.loader import LoadedCode
from tensmith.runtime.pool import POOL, checked_thread_count
from tensmith.runtime.run_state import RunState
from tensmith.runtime.signature import Signature, TensorInfo
from tensmith.runtime.trace import CallHook, Recorder, Trace

__all__ = ["Executable", "TensorInfo"]

_MAX_IDLE_STATES = 8
_MAX_SPARE_ARENA_BYTES = 64 << 20  # of an idle state that is not the next to be lent
_CLOSE_POLL_SECONDS = 0.0005


class Executable:
    """Counts as one of the "models" in `live_resources()`. A file object may be closed once this exists.

    Runs take no lock: each step that they share is one operation on a list, which is atomic. That is faster,
    and leaves nothing held after a fork or a `KeyboardInterrupt`.
    """

    def __init__(self, source: str | os.PathLike[str] | BinaryIO, threads: int | None = None) -> None:
        require_supported_host()
        self._threads = None if threads is None else checked_thread_count(threads)
        self._users: list[int] = []  # the threads that are inside a method now
        self._closing = False
        self._states = _States()
        with ExitStack() as stack:
            self._artifact = Artifact(source)
            stack.callback(self._artifact.close)
            self._code = LoadedCode(self._artifact, stack)
            stack.callback(self._states.close)
            self.manifest = self._artifact.manifest
            self._signature = Signature(self.manifest)
            self.inputs, self.outputs = self._signature.inputs, self._signature.outputs
            self._resource = Resource(
                "models", stack.pop_all().close, f"the model from {self._artifact.name}"
            )
        _EXECUTABLES.add(self)

    @property
    def threads(self) -> int:
        """The most threads that a run uses now."""
        return POOL.share(self._threads)

    @property
    def closed(self) -> bool:
        return self._closing

    def run(
        self,
        feeds: Mapping[str, object],
        outputs: Iterable[str] | None = None,
        recorder: Recorder | None = None,
    ) -> list[NDArray[Any]]:
        """New arrays for all the outputs in order, or for those named."""
        user = threading.get_ident()
        try:
            self._users.append(user)
            if self._closing:
                raise ClosedError("the model is closed")
            picks = None if outputs is None else self._signature.output_positions(outputs)
            arrays = self._signature.arrays(feeds)
            states = self._states
            try:
                state = states.idle.pop()
            except IndexError:
                state = RunState(self._artifact, self._code, self._signature)
                states.all.add(state)
            try:
                threads = POOL.share(self._threads)
                results = state.trace(arrays, threads, recorder) if recorder else state.run(arrays, threads)
            finally:
                if states.idle:
                    states.trim()
                states.idle.append(state)
        finally:
            self._users.remove(user)
        return results if picks is None else [results[position] for position in picks]

    def trace(
        self, feeds: Mapping[str, object], *, before: CallHook | None = None, after: CallHook | None = None
    ) -> Trace:
        """Run once, timing each call. `before` and `after` are given each call's index in the manifest."""
        threads = len(self.thread_ids())
        recorder = Recorder(self.manifest, self._code.address, threads, before, after)
        start = time.monotonic_ns()
        outputs = self.run(feeds, None, recorder)
        return Trace(outputs, start, time.monotonic_ns(), threads, recorder)

    def thread_ids(self) -> list[int]:
        """The kernel's ids of the threads that a run from this thread uses: itself, then the workers."""
        user = threading.get_ident()
        try:
            self._users.append(user)
            if self._closing:
                raise ClosedError("the model is closed")
            return [threading.get_native_id(), *POOL.worker_ids(self.threads)]
        finally:
            self._users.remove(user)

    def write_to(self, file: BinaryIO) -> None:
        """Copy the artifact, as it was loaded."""
        user = threading.get_ident()
        try:
            self._users.append(user)
            if self._closing:
                raise ClosedError("the model is closed")
            self._artifact.write_to(file)
        finally:
            self._users.remove(user)

    def close(self) -> None:
        """Wait for other threads' runs, and free everything. Arrays that were returned stay valid."""
        if threading.get_ident() in self._users:
            raise TensmithError("a model cannot be closed from inside its own run")
        self._closing = True
        while self._users and not self._resource.closed:
            time.sleep(_CLOSE_POLL_SECONDS)
        self._resource.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _after_fork(self) -> None:
        self._users[:] = [user for user in self._users if user == threading.get_ident()]


class _States:
    """The run states of one executable. The last to be returned, whose arena is warmest, is lent first."""

    def __init__(self) -> None:
        self.idle: list[RunState] = []
        self.all: set[RunState] = set()

    def trim(self) -> None:
        """Free what a burst of concurrent runs has left behind."""
        for age, state in enumerate(self.idle[::-1], 1):
            if age >= _MAX_IDLE_STATES or state.arena_bytes > _MAX_SPARE_ARENA_BYTES:
                with suppress(ValueError):  # another thread has just taken it
                    self.idle.remove(state)
                    self.all.remove(state)
                    state.close()

    def close(self) -> None:
        states, self.all, self.idle = self.all, set(), []
        close_all(state.close for state in states)


_EXECUTABLES: weakref.WeakSet[Executable] = weakref.WeakSet()


def _after_fork() -> None:
    for executable in _EXECUTABLES:
        executable._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
