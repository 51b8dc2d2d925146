"""Bounds each model's efficiency on many threads from its kernels' task counts, so it needs no such machine.

A call of `n` equal tasks takes `ceil(n / threads)` rounds. Calls count by their flops.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence

from benchmarks import models
from benchmarks.engines import symbolic_sizes
from benchmarks.report import table
from tensmith.api.options import PRECISIONS, checked_options
from tensmith.backends import backend_for
from tensmith.compiler.lower import Shared, lower
from tensmith.compiler.observer import Observer
from tensmith.compiler.pipeline import optimise
from tensmith.compiler.vm.program import THREADS, KernelCall
from tensmith.frontend.onnx import import_model, read_model
from tensmith.ir.expr.size import atom_of, substitute

AIMS = {16: 0.9, 64: 0.65}
EXEMPT = ("mobilenetv2",)  # whose layers are too small to share so widely


def calls_of(name: str, target: str, precision: str) -> Sequence[KernelCall]:
    file = models.path(name)
    options = checked_options(symbolic_sizes(file, models.feeds(name)), target, precision)
    backend = backend_for(options.target)
    graph = optimise(import_model(read_model(file), options.shapes), backend, Observer())
    return lower(graph, Shared(backend, nodes=graph.nodes), Observer()).calls


def idle_work(calls: Sequence[KernelCall], threads: int) -> Counter[str]:
    """For each kernel, the flops that threads could have done while they waited for its last round."""
    idle: Counter[str] = Counter()
    for call in calls:
        tasks = substitute(call.tasks, {atom_of(THREADS): threads})
        idle[f"{call.name}, {tasks} tasks"] += call.flops * (-tasks % threads) // max(tasks, 1)
    return idle


def efficiency(calls: Sequence[KernelCall], threads: int) -> float:
    work = sum(call.flops for call in calls)
    return work / (work + idle_work(calls, threads).total())


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.many_cores", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--target", default="host")
    parser.add_argument("--precision", choices=PRECISIONS, default="exact")
    options, rows, met = parser.parse_args(), [], True
    for name in options.models:
        calls = calls_of(name, options.target, options.precision)
        bounds = {threads: efficiency(calls, threads) for threads in AIMS}
        met &= name in EXEMPT or all(bounds[threads] >= aim for threads, aim in AIMS.items())
        worst = idle_work(calls, max(AIMS)).most_common(1)[0][0]
        rows.append([name, *(f"{bound:.0%}" for bound in bounds.values()), worst])
    print(table(["Model", *(f"{threads} threads" for threads in AIMS), "Most idle"], rows))
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
