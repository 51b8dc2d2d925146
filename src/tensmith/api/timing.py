"""Measures how long a call takes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tensmith.base.errors import InputError

WARM_UP_SHARE = 0.1  # of the measuring time: fills the caches and wakes the threads
MIN_RUNS = 3


@dataclass(frozen=True)
class Timing:
    """The wall-clock time of repeated runs, in milliseconds."""

    runs: int
    best_ms: float
    median_ms: float
    p90_ms: float
    times_ms: tuple[float, ...] = field(repr=False)


def _repeat(call: Callable[[], object], seconds: float, min_runs: int) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < min_runs:
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def measure(call: Callable[[], object], seconds: float) -> Timing:
    if not (isinstance(seconds, int | float) and 0 <= seconds < float("inf")):
        raise InputError(f"seconds must be a finite number that is not negative, not {seconds!r}")
    _repeat(call, WARM_UP_SHARE * seconds, min_runs=1)
    times = _repeat(call, seconds, MIN_RUNS)
    best, median, p90 = np.percentile(times, [0, 50, 90]).tolist()
    return Timing(len(times), best, median, p90, tuple(times))
