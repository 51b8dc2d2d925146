"""Checks that profiling does not change what it measures: `python -m benchmarks.profiler [MODEL ...]`."""

import statistics
import sys

import tensmith
from benchmarks import models
from tensmith.profiling import PapiCollector, PerfCollector

ROUNDS, RUNS, THREADS = 15, 6, 2


def check(name: str) -> bool:
    feeds, ratios, shares, clocks = models.feeds(name), [], [], []
    with tensmith.compile(models.path(name), threads=THREADS) as model:
        model.profile(feeds)
        for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine hits both
            plain = model.benchmark(feeds, repeats=RUNS, warmup=1)
            report = model.profile(feeds, runs=RUNS, warmup=0)
            ratios.append(report.total_us / (1e3 * plain.median_ms))
            shares.append(sum(call.share for call in report.calls))
        for _ in range(5):
            collectors = PerfCollector(["task-clock"]), PapiCollector(["perf::TASK-CLOCK"])
            report = model.profile(feeds, collectors, runs=RUNS, warmup=0)
            clocks.append([nanoseconds / (1e3 * report.total_us) for nanoseconds in report.metrics.values()])
    ratio, share, perf, papi = map(statistics.median, (ratios, shares, *zip(*clocks)))
    named = all(call.nodes for call in report.calls)
    print(
        f"{name}: profiled / unprofiled {ratio:.3f}, in calls {share:.1%}, all name their nodes: {named}, "
        f"task-clock / wall time on {THREADS} threads {perf:.2f} (perf) and {papi:.2f} (PAPI)"
    )
    clocks_agree = all(abs(clock / THREADS - 1) < 0.15 for clock in (perf, papi))
    return abs(ratio - 1) < 0.05 and share >= 0.95 and named and clocks_agree


if __name__ == "__main__":
    results = [check(name) for name in sys.argv[1:] or ("resnet50", "minilm")]
    sys.exit(not all(results))
