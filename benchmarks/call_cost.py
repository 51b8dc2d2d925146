"""What one call of a tiny `vm` function costs, in calls of `numpy.add`: `python -m benchmarks.call_cost`."""

import sys
import timeit

import numpy as np

from tensmith import lang

MOST_RATIO = 20
CALLS, ROUNDS = 5_000, 30


def main() -> int:
    a, b = np.ones(4, np.float32), np.ones(4, np.float32)
    x, y = lang.var("x", ("n",)), lang.var("y", ("n",))
    with lang.create_executor("vm") as executor:
        add = executor.evaluate(lang.function([x, y], x + y))
        branch = executor.evaluate(lang.function([x, y], lang.if_(x[0] > 0, x + y, x)))
        result = add(a, b)
        cases = {
            "numpy.add": lambda: np.add(a, b),
            "x + y": lambda: add(a, b),
            "x + y, on Tensors": lambda: add(result, result),
            "with a branch": lambda: branch(a, b),
        }
        # Taking turns gives each case the same share of any disturbance.
        rounds = [[timeit.timeit(case, number=CALLS) for case in cases.values()] for _ in range(ROUNDS)]
    seconds = dict(zip(cases, np.min(rounds, axis=0) / CALLS))
    for name, each in seconds.items():
        print(f"{name:20}{each * 1e6:6.2f} us {each / seconds['numpy.add']:6.1f}x")
    return int(seconds["x + y"] > MOST_RATIO * seconds["numpy.add"])


if __name__ == "__main__":
    sys.exit(main())
