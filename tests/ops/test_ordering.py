import numpy as np
import pytest

from tensmith.ops.ordering import MOST_INSERTED, argsort
from tests.compiler.harness import HOST_TARGETS, check, normal, tensor


@pytest.mark.parametrize("descending", [False, True])
def test_selection_is_stable_and_takes_nan_as_largest(descending):
    x, counted = tensor("x", 3, "n"), tensor("counted", "k")

    def case(n, k):
        rows = np.round(3 * normal(3, n))
        rows[0, ::7], rows[1] = np.nan, np.sort(rows[1])
        return [rows, normal(k)]

    def oracle(rows, k):
        ranks = np.nan_to_num(rows, nan=np.inf)
        return np.argsort(-ranks if descending else ranks, kind="stable")[:, : len(k)]

    sizes = [
        (0, 0),
        (5, 0),
        (1, 1),
        (15, 15),
        (17, 1),
        (99, 16),
        (1201, MOST_INSERTED),
        (1201, MOST_INSERTED + 1),
        (257, 256),
        (4099, 300),
        (4099, 4099),
    ]
    y = argsort(x, descending=descending, count=counted.shape[0])
    check([x, counted], y, oracle, [case(*each) for each in sizes], HOST_TARGETS[-1], 0)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "int64", "uint64", "bool"])
def test_every_type_is_sorted_by_its_digits(dtype):
    x, random = tensor("x", "n", dtype=dtype), np.random.default_rng(0)

    def case(n):
        any_bits = np.frombuffer(random.bytes(n * x.dtype.itemsize), "uint8" if dtype == "bool" else dtype)
        values = any_bits > 99 if dtype == "bool" else any_bits.copy()
        values[::5], values[1::5] = np.array([0.0, -0.0]).astype(dtype)
        return [values]

    cases = [case(n) for n in (0, 1, 65, 255, 257, 1031)]
    check(
        [x], argsort(x, descending=False), lambda a: np.argsort(a, kind="stable"), cases, HOST_TARGETS[0], 0
    )
