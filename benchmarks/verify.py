"""Checks Tensmith's answers on the benchmark models against ONNX Runtime's."""

import argparse
import sys
from collections.abc import Iterable, Iterator

import numpy as np

import tensmith
from benchmarks import models, varied
from benchmarks.accuracy import TOLERANCE
from benchmarks.engines import onnxruntime_session, relative_error
from benchmarks.models import Feeds

NAMES = (*models.NAMES, *varied.NAMES)

# Every batch size, and lengths on both sides of each likely tile edge.
LENGTHS = (
    1,
    2,
    3,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    32,
    33,
    47,
    48,
    49,
    63,
    64,
    65,
    127,
    128,
    129,
    255,
    257,
    511,
    512,
)
SIZES = (
    *((1, length) for length in LENGTHS),
    *((batch, LENGTHS[7 * batch % len(LENGTHS)]) for batch in range(2, 33)),
    *((32, 1), (32, 512)),
)


def ragged_feeds(batch: int, length: int) -> Feeds:
    """MiniLM's inputs: one full row, and others of random lengths."""
    random = np.random.default_rng([batch, length])
    return models.text_feeds(random, [length, *random.integers(1, length + 1, batch - 1).tolist()], length)


def errors(name: str, cases: Iterable[Feeds]) -> Iterator[tuple[str, float]]:
    """Compile the model once, and give each case's description and error."""
    file = models.path(name)
    oracle = onnxruntime_session(file, threads=0, sizes={})
    with tensmith.compile(file) as model:
        for feeds in cases:
            shape = "x".join(map(str, next(iter(feeds.values())).shape))
            yield f"{name} {shape}", max(map(relative_error, model.run(feeds), oracle.run(None, feeds)))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.verify", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    passed = failed = 0
    for name in parser.parse_args().models:
        cases = list(varied.cases(name)) if name in varied.NAMES else [models.feeds(name)]
        if name == "minilm":
            cases += [ragged_feeds(batch, length) for batch, length in SIZES]
        for case, error in errors(name, cases):
            right = error <= TOLERANCE
            passed, failed = passed + right, failed + (not right)
            print(f"{case:<28}{error:.1e}  {'ok' if right else 'WRONG'}", flush=True)
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
