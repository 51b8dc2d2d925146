"""Times engines in turns, each in its own process, so that a noisy machine slows them all alike."""

import multiprocessing
import os
import re
import signal
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from benchmarks.engines import Run

BURST_SECONDS = 0.25


def _peak_megabytes() -> float:
    # Unlike getrusage, this does not count what the parent held before the exec.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _best_of_burst(run: Run, seconds: float, least_runs: int) -> float:
    times: list[float] = []
    while len(times) < least_runs or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def _serve(load: Callable[[], Run], least_runs: int, parent: Connection) -> None:
    start = time.perf_counter()
    run = load()
    loaded = time.perf_counter()
    output = run()
    first_result = time.perf_counter()
    peak = _peak_megabytes()
    parent.send((loaded - start, first_result - start, peak, output))
    while True:
        parent.send((_best_of_burst(run, parent.recv(), least_runs), _peak_megabytes()))


class Contestant:
    """A fresh process that has loaded and run once. It is suspended between bursts: idle workers spin."""

    def __init__(self, load: Callable[[], Run], least_runs: int = 2) -> None:
        """A burst has two runs by default, since its first finds the caches cold."""
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(load, least_runs, far_end))
        self._process.start()
        far_end.close()
        try:
            self.load_seconds, self.first_result_seconds, self.peak_megabytes, self.output = self._answer()
        except BaseException:
            self.close()
            raise

    def burst(self, seconds: float) -> float:
        """The best time, in seconds, of the runs in one burst."""
        self._signal(signal.SIGCONT)
        self._pipe.send(seconds)
        best, self.peak_megabytes = self._answer()
        return float(best)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError:
            self._process.join()
            raise ChildProcessError(
                f"an engine's process ended with status {self._process.exitcode}"
            ) from None
        self._signal(signal.SIGSTOP)
        return answer

    def _signal(self, number: int) -> None:
        assert self._process.pid is not None
        os.kill(self._process.pid, number)


def race(contestants: list[Contestant], rounds: int, seconds: float = BURST_SECONDS) -> list[list[float]]:
    """Each contestant's best time in each round."""
    bests: list[list[float]] = [[] for _ in contestants]
    for number in range(rounds):
        for turn in range(len(contestants)):
            index = (number + turn) % len(contestants)  # nobody always goes first
            bests[index].append(contestants[index].burst(seconds))
    return bests


def speed_up(ours: list[float], theirs: list[float]) -> float:
    """The median over rounds of how many times faster we were."""
    return statistics.median(their / our for our, their in zip(ours, theirs, strict=True))
