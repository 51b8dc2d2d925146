"""Checks that crowded cores do not collapse the pool: `python -m benchmarks.contention [MODEL]`."""

import multiprocessing
import sys
import time
from multiprocessing.queues import SimpleQueue

import tensmith
from benchmarks import models

SECONDS = 1.0
LEAST_SHARE = 0.7  # of the runs a second that one process gets with a thread for each core


def count_runs(name: str, threads: int, start: float, rates: "SimpleQueue[float]") -> None:
    feeds, runs = models.feeds(name), 0
    with tensmith.compile(models.path(name), threads=threads) as model:
        while time.monotonic() < start:
            model.run(feeds)
        start = time.monotonic()
        while (elapsed := time.monotonic() - start) < SECONDS:
            model.run(feeds)
            runs += 1
    rates.put(runs / elapsed)


def throughput(name: str, processes: int, threads: int) -> float:
    context = multiprocessing.get_context("fork")
    rates, start = context.SimpleQueue(), time.monotonic() + 0.3 * (processes + 1)
    children = [
        context.Process(target=count_runs, args=(name, threads, start, rates)) for _ in range(processes)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert not any(child.exitcode for child in children)
    return sum(rates.get() for _ in children)


def main(name: str = "minilm") -> bool:
    with tensmith.compile(models.path(name)) as model:
        model.run(models.feeds(name))
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(SECONDS)
        idle = (time.process_time() - before) / SECONDS
    print(f"an idle pool uses {idle:.3%} of a core")
    cores, shares = tensmith.threads.count(), []
    for processes, threads in ((1, 2 * cores), (1, 8 * cores), (2, cores), (4, cores), (4, 4 * cores)):
        shares.append(throughput(name, processes, threads) / throughput(name, 1, cores))
        print(f"{processes} x {threads} threads on {cores} cores: {shares[-1]:.0%} of the usual throughput")
    return idle < 0.001 and min(shares) >= LEAST_SHARE


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:2]))
