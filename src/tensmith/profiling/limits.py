"""A device's FMA peak and memory bandwidth: a CPU's as measured on the pool, and a GPU's as rated."""

import io
import time
from contextlib import closing
from functools import cache

import numpy as np

from tensmith.base.host import host_target, usable_cores
from tensmith.base.os import cpu_name, last_level_cache_bytes, usable_memory
from tensmith.profiling.records import Machine
from tensmith.runtime.cuda.gpu import attribute_of, describe_gpu, ordinal_of
from tensmith.runtime.executable import Executable

_FMA_TASKS_PER_THREAD = 64
_LEAST_READ_BYTES = 256 << 20
_TURN_SECONDS = 0.08
_LEAST_ROUNDS, _MOST_ROUNDS = 5, 10
_QUIET_SHARE = 0.85  # of the cores, which an undisturbed round gets


class Probe:
    """A program whose every run does `work` operations, or reads that many bytes."""

    def __init__(self, artifact: bytes, shape: tuple[int, int], work: int, threads: int) -> None:
        self.work = work
        # Written, and not just allocated: untouched pages all map to one page of zeros.
        self._feeds = {"x": np.full(shape, 0.5, np.float32)}
        self._executable = Executable(io.BytesIO(artifact), threads)

    def run(self) -> int:
        self._executable.run(self._feeds)
        return self.work

    def close(self) -> None:
        self._feeds = {}
        self._executable.close()


def open_fma_probe(threads: int) -> Probe:
    from tensmith.profiling.probes import FMA_STEPS, fma_floats, fma_probe

    tasks, floats = _FMA_TASKS_PER_THREAD * threads, fma_floats(host_target())
    return Probe(fma_probe(host_target()), (tasks, floats), 2 * tasks * floats * FMA_STEPS, threads)


def open_read_probe(threads: int) -> Probe:
    """A run reads several times what the caches hold, and so also evicts all else from them."""
    from tensmith.profiling.probes import READ_TASK_FLOATS, read_probe

    size = min(max(_LEAST_READ_BYTES, 4 * last_level_cache_bytes()), usable_memory() // 4)
    tasks = max(size // (4 * READ_TASK_FLOATS), 1)
    return Probe(read_probe(host_target()), (tasks, READ_TASK_FLOATS), 4 * tasks * READ_TASK_FLOATS, threads)


@cache
def measured_machine(threads: int) -> Machine:
    """The best rates seen. They are kept for good, so no one slow spell of the machine may decide them.

    The probes take turns for several rounds, and go on for more while other processes are taking the cores.
    """
    peak = bandwidth = 0.0
    with closing(open_fma_probe(threads)) as fma, closing(open_read_probe(threads)) as read:
        for number in range(1, _MOST_ROUNDS + 1):
            began, cpu_began = time.perf_counter(), time.process_time()
            bandwidth, peak = max(bandwidth, _best_rate(read)), max(peak, _best_rate(fma))
            cores = (time.process_time() - cpu_began) / (time.perf_counter() - began)
            if number >= _LEAST_ROUNDS and cores >= _QUIET_SHARE * min(threads, usable_cores()):
                break
    return Machine(cpu_name(), threads, peak / 1e9, bandwidth / 1e9)


def rated_gpu(device: str) -> Machine:
    """From the clocks that its driver reports, in kilohertz. Memory moves its width twice in each cycle."""
    gpu = describe_gpu(ordinal_of(device))
    clock, memory_clock, bits = (
        attribute_of(gpu.ordinal, name)
        for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
    )
    lanes = 64 if gpu.capability == 80 else 128  # float32 multiply-adds of a multiprocessor in each cycle
    peak, bandwidth = 2 * lanes * gpu.multiprocessors * clock / 1e6, 2 * memory_clock * bits / 8 / 1e6
    return Machine(gpu.name, 1, peak, bandwidth, device)


def _best_rate(probe: Probe) -> float:
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        probe.run()
        times.append(time.perf_counter() - start)
    return probe.work / min(times)
