"""A call of a model on a runner, which can be made in batches of runs that the device itself times."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from tensmith.remote.runner.tensors import RunnerTensor
from tensmith.runtime.trace import Trace


class Invocation(ExitStack):
    """Owns the call's tensors. `perform` has the driver make the call, whose device finds the batch here."""

    def __init__(self, perform: Callable[["Invocation"], Any], threads: int) -> None:
        super().__init__()
        self._perform, self.threads = perform, threads
        self._tensors: list[RunnerTensor] = []
        self._taken = 0
        self.count, self.traced = 1, False
        self.spans: list[tuple[int, int]] = []  # when each run of the batch started and ended
        self.traces: list[Trace] = []

    def result(self, count: int = 1, traced: bool = False) -> Any:
        """Its tensors last only as long as this."""
        self.count, self.traced, self._taken = count, traced, 0
        return self._perform(self)

    def run(self, count: int) -> list[int]:
        """Each run's nanoseconds."""
        self.result(count)
        return [end - start for start, end in self.spans]

    def trace(self, count: int) -> list[Trace]:
        self.result(count, traced=True)
        return self.traces

    def tensor(self, make: Callable[[], RunnerTensor]) -> RunnerTensor:
        """Every batch asks for the same tensors in the same order, and gets those that the first made."""
        if self._taken == len(self._tensors):
            self._tensors.append(self.enter_context(closing(make())))
        self._taken += 1
        return self._tensors[self._taken - 1]
