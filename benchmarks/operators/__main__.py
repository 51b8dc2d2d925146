"""Races single operators against ONNX Runtime on one thread, and prints a table with the losses first."""

import argparse
import math
import re
import statistics
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import tensmith
from benchmarks.arguments import positive
from benchmarks.engines import onnxruntime_session, relative_error
from benchmarks.operators.case import Case
from benchmarks.operators.cases import FAMILIES
from benchmarks.race import speed_up

BURST_SECONDS = 0.012
MOST_ERROR = 1e-3
LEAST_SPEED_UP = 0.9


@dataclass(frozen=True)
class Result:
    case: Case
    symbolic: bool
    ours: float
    theirs: float
    speed_up: float
    agrees: bool

    def __str__(self) -> str:
        cells = [self.case.name, self.case.shape, "symbolic" if self.symbolic else "fixed"]
        cells += [f"{seconds * 1e6:,.0f} us" for seconds in (self.ours, self.theirs)]
        return f"| {' | '.join(cells)} | {self.speed_up:.2f}x{'' if self.agrees else ', WRONG'} |"


def agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype.kind == "f":
        return relative_error(actual, expected) <= MOST_ERROR
    return np.array_equal(actual, expected)


def best_of_burst(run: Callable[[], object]) -> float:
    timer, times = timeit.Timer(run), []
    while len(times) < 2 or sum(times) < BURST_SECONDS:
        times.append(timer.timeit(1))
    return min(times)


def race(case: Case, symbolic: bool, target: str, rounds: int) -> Result:
    """On one thread neither engine has workers that spin, so they can share a process."""
    model, feeds = case.model(symbolic), case.feeds()
    session = onnxruntime_session(model.SerializeToString(), 1, {})
    with tensmith.compile(model, target=target, threads=1) as compiled:
        runs = partial(compiled.run, feeds), partial(session.run, None, feeds)
        agrees = all(agree(*pair) for pair in zip(*(run() for run in runs), strict=True))
        ours, theirs = map(list, zip(*([best_of_burst(run) for run in runs] for _ in range(rounds))))
    return Result(case, symbolic, min(ours), min(theirs), speed_up(ours, theirs), agrees)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("names", nargs="*", help="race only the cases or families whose names start so")
    parser.add_argument("--target", default="host")
    parser.add_argument("--rounds", type=positive, default=11)
    arguments = parser.parse_args()
    wanted = re.compile("|".join(map(re.escape, arguments.names)), re.IGNORECASE)
    cases = [
        case
        for family in FAMILIES
        for case in family()
        if any(map(wanted.match, (case.name, family.__name__)))
    ]
    if not cases:
        parser.error(f"no operator matches; the families are {', '.join(each.__name__ for each in FAMILIES)}")
    results = []
    for case in cases:
        for symbolic in (False, True):
            results.append(race(case, symbolic, arguments.target, arguments.rounds))
            if sys.stderr.isatty():
                print(f"{len(results)} of {2 * len(cases)}", end="\r", file=sys.stderr)
    results.sort(key=lambda result: (result.agrees, result.speed_up))
    print("| Operator | Input | Sizes | Tensmith | ONNX Runtime | Speed-up |\n|---|---|---|--:|--:|--:|")
    print(*results, sep="\n")
    mean = math.exp(statistics.fmean(math.log(result.speed_up) for result in results))
    losses = sum(result.speed_up < LEAST_SPEED_UP for result in results)
    print(f"\n{losses} of {len(results)} are under {LEAST_SPEED_UP}x. The geometric mean is {mean:.2f}x.")
    return int(not all(result.agrees for result in results))


if __name__ == "__main__":
    sys.exit(main())
