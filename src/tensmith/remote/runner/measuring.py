"""Benchmarks and profiles by the device's clock. Runs go in batches, which keeps the workers awake."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from tensmith.api.timing import MIN_REPEATS, WARM_UP_SHARE, Timing, timing_of
from tensmith.backends.cpu.host.runner import Command
from tensmith.base.errors import UnsupportedError
from tensmith.profiling import Report, probes, profiler
from tensmith.profiling.records import Machine
from tensmith.profiling.summary import summarise
from tensmith.remote.runner.device import RunnerDevice
from tensmith.remote.runner.invocation import Invocation
from tensmith.remote.served import BenchmarkPlan, ProfilePlan
from tensmith.runtime.executable import Executable

_MAX_BATCH = 10_000
_READ_BYTES = 64 << 20  # several times the caches of a board, and well within its memory
_FMA_TASKS_PER_THREAD = 8
_PROBE_SECONDS = 0.2


class Meter:
    def __init__(self, device: RunnerDevice) -> None:
        self._device, self._target = device, device.target
        self._machines: dict[int, Machine] = {}

    def benchmark(self, call: Invocation, plan: BenchmarkPlan) -> Timing:
        with ExitStack() as stack:
            flush = stack.enter_context(self._read_probe(call.threads))[0] if plan.flush_cache else None
            warm_up_seconds = WARM_UP_SHARE * plan.seconds if plan.warmup is None else 0
            _runs(call.run, 1 if plan.warmup is None else plan.warmup, warm_up_seconds)
            times: list[float] = []
            runs = elapsed = last = 0
            least, wanted = (MIN_REPEATS, 1e9 * plan.seconds) if plan.repeats is None else (plan.repeats, 0)
            waiting: list[int] = []
            while len(times) < least or elapsed < wanted:
                count, spent, began = 0, 0, elapsed
                while not count or elapsed - began < 1e6 * plan.min_repeat_ms:
                    if flush:
                        elapsed += flush(1)[0]
                    if not waiting:
                        left = max(wanted - elapsed, 1e6 * plan.min_repeat_ms - (elapsed - began))
                        batch = max(least - len(times), int(left / last) if last else 1)
                        waiting = call.run(1 if flush else min(max(batch, 1), _MAX_BATCH))[::-1]
                    last = max(waiting.pop(), 1)
                    count, spent, elapsed = count + 1, spent + last, elapsed + last
                times.append(spent / count / 1e6)
                runs += count
        return timing_of(runs, times)

    def profile(self, call: Invocation, plan: ProfilePlan) -> Report:
        if plan.collectors:
            raise UnsupportedError("a device behind a runner has no collectors; profile it without them")
        first = call.trace(1)[0]  # refuses bad inputs before anything slow
        machine = self._machine(call.threads)
        warm_up = (1, profiler.WARM_UP_SECONDS) if plan.warmup is None else (plan.warmup, 0)
        durations = _runs(call.run, *warm_up) or [first.end_ns - first.start_ns]
        most = min(profiler.MAX_RUNS, profiler.MAX_LAUNCHES // max(len(first.calls), 1))
        fitting = int(1e9 * profiler.TIMED_SECONDS / max(min(durations), 1))
        return summarise(
            "model", machine, call.trace(plan.runs or max(min(fitting, most), profiler.MIN_RUNS)), {}
        )

    def _machine(self, threads: int) -> Machine:
        if threads not in self._machines:
            shape = _FMA_TASKS_PER_THREAD * threads, probes.fma_floats(self._target)
            with self._probe(probes.fma_probe(self._target), shape, threads) as run:
                peak = 2 * shape[0] * shape[1] * probes.FMA_STEPS / min(_runs(run, 2, _PROBE_SECONDS))
            with self._read_probe(threads) as (run, size):
                bandwidth = size / min(_runs(run, 2, _PROBE_SECONDS))
            self._machines[threads] = Machine(self._target.name, threads, peak, bandwidth)
        return self._machines[threads]

    @contextmanager
    def _read_probe(self, threads: int) -> Iterator[tuple[Callable[[int], list[int]], int]]:
        shape = _READ_BYTES // (4 * probes.READ_TASK_FLOATS), probes.READ_TASK_FLOATS
        with self._probe(probes.read_probe(self._target), shape, threads) as run:
            yield run, _READ_BYTES

    @contextmanager
    def _probe(
        self, artifact: bytes, shape: tuple[int, int], threads: int
    ) -> Iterator[Callable[[int], list[int]]]:
        with (
            Executable(io.BytesIO(artifact), threads, device_for=lambda _: self._device) as model,
            closing(self._device.buffers.empty(np.dtype(np.float32), shape, "a probe of its speed")) as x,
        ):
            self._device.runner.tell(Command.FILL, x.address, 0x3F, x.nbytes)  # each float is about 0.75
            with self._device.invocation(lambda: model.run({"x": x}), threads) as call:
                yield call.run


def _runs(run: Callable[[int], list[int]], least: int, seconds: float) -> list[int]:
    """The nanoseconds of at least `least` runs, which together take at least `seconds`."""
    durations: list[int] = []
    while (missing := least - len(durations)) > 0 or sum(durations) < 1e9 * seconds:
        fitting = int((1e9 * seconds - sum(durations)) / max(durations[-1], 1)) if durations else 1
        durations += run(min(max(missing, fitting, 1), _MAX_BATCH))
    return durations
