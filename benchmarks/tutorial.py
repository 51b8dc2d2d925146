"""Races each step of the matmul tutorial against the built-in product: `python -m benchmarks.tutorial`."""

import argparse
import contextlib
import io
import re
import statistics
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser

import tensmith
from benchmarks.engines import Run
from benchmarks.race import Contestant, race, speed_up
from tensmith import te

PAGE = Path(__file__).parent.parent / "docs" / "tensor-expressions.md"
TARGET_SHARE = 0.7


def steps() -> list[tuple[str, str]]:
    """The title and the code of each step, from the page itself."""
    section = PAGE.read_text().partition("## Tutorial")[2].partition("\n## ")[0]
    return re.findall(r"^\*\*(.+?)\.\*\*.*?```python\n(.*?)```", section, re.DOTALL | re.MULTILINE)


def _runner(model: tensmith.Model, size: int) -> Run:
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    return lambda: model.run({"A": a, "B": b})[0]


def load_step(count: int, size: int, threads: int | None) -> Run:
    names: dict = {}
    with contextlib.redirect_stdout(io.StringIO()):
        for _, code in steps()[:count]:
            exec(code, names)
    return _runner(te.build(names["schedule"], [names["A"], names["B"]], threads=threads), size)


def load_built_in(size: int, threads: int | None) -> Run:
    matrix = f"float[{size}, {size}]"
    graph = f"g({matrix} A, {matrix} B) => ({matrix} C) {{ C = MatMul(A, B) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    return _runner(tensmith.compile(model, threads=threads), size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--first-step", type=int, default=1, help="the plain loops take seconds a run")
    options = parser.parse_args()
    loads = {"Built in": partial(load_built_in, options.size, options.threads)}
    for count, (title, _) in list(enumerate(steps(), 1))[options.first_step - 1 :]:
        loads[title] = partial(load_step, count, options.size, options.threads)
    with contextlib.ExitStack() as stack:
        contestants = [stack.enter_context(Contestant(load)) for load in loads.values()]
        for contestant in contestants:
            np.testing.assert_allclose(contestant.output, contestants[0].output, atol=1e-3)
        bests = race(contestants, options.rounds)
    for title, times in zip(loads, bests):
        seconds, share = statistics.median(times), speed_up(times, bests[0])
        print(f"{title:16}{1e3 * seconds:9.1f} ms{2e-9 * options.size**3 / seconds:8.1f} GFLOP/s{share:7.1%}")
    if speed_up(bests[-1], bests[0]) < TARGET_SHARE:
        raise SystemExit(f"the last step is below {TARGET_SHARE:.0%} of the built-in product")


if __name__ == "__main__":
    main()
