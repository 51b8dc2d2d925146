import numpy as np
import pytest

from tensmith.backends.cuda.passes import parallel_routines
from tensmith.ir.expr.size import symbol
from tensmith.ops.ordering import argsort, order_of_rows
from tests.backends.cuda.kernels.compiled import ORDERS, Compiled
from tests.compiler.harness import normal, tensor


def ordered(x, descending):
    """Stable, with NaN as the largest."""
    ranks = np.unique(x.astype(float) if x.dtype.itemsize < 4 else x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, kind="stable")


def with_ties(*shape):
    x = (normal(*shape) * 40).round()
    x.flat[::17], x.flat[5::61], x.flat[7::67], x.flat[3::11] = np.nan, np.inf, -np.inf, -0.0
    x.flat[::34] = -np.nan
    return x


def check(shape, *cases, count=None, descending=False):
    x = tensor("x", *shape, dtype=cases[0].dtype.name)
    compiled = Compiled([x], argsort(x, descending=descending, count=count))
    for order in ORDERS:
        for case, actual in zip(cases, compiled.run(*([case] for case in cases), order=order)):
            np.testing.assert_array_equal(actual, ordered(case, descending)[..., :count], strict=True)
    return compiled


def test_the_best_of_a_long_row_are_found_by_many_blocks():
    case = with_ties(1, 6151)
    tiles, _ = check(case.shape, case, count=500, descending=True).launches(case)
    assert tiles.blocks == 4


@pytest.mark.parametrize(
    ("n", "count"), [(1, 1), (2, 2), (7, 2), (64, 64), (257, 1), (2048, 9), (2049, 2049)]
)
def test_fixed_lengths(n, count):
    check(
        ("rows", n), with_ties(37 if n < 100 else 2, n), with_ties(0, n), count=count, descending=n % 2 == 0
    )


def test_any_length_through_every_level(monkeypatch):
    monkeypatch.setattr(parallel_routines, "_MERGED", 2)
    monkeypatch.setattr(parallel_routines, "_LAST_SYMBOLIC_SPAN", 4096)
    check(("rows", "n"), *(with_ties(2, n) for n in (0, 1, 31, 2047, 2048, 2049, 4096)), with_ties(1, 8501))


def test_a_count_that_is_symbolic():
    x, room = tensor("x", 2, "n"), tensor("room", "k")
    cases = [[with_ties(2, n), normal(k)] for n, k in ((5, 0), (5, 5), (2100, 1), (4200, 200), (4200, 2100))]
    results = Compiled([x, room], argsort(x, descending=True, count=symbol("k"))).run(*cases)
    for (case, wanted), actual in zip(cases, results):
        np.testing.assert_array_equal(actual, ordered(case, True)[:, : len(wanted)], strict=True)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64", "float16", "float64"])
def test_each_kind_of_key(dtype):
    if "float" in dtype:
        case = with_ties(2, 300).astype(dtype)
    else:
        case = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 300))
        case = case > 0 if dtype == "bool" else case.astype(dtype)
    check(case.shape, case, descending="u" in dtype)


def test_rows_of_one_number():
    x, case = tensor("x", 300, 1), with_ties(300, 1)
    compiled = Compiled([x], order_of_rows(x))
    np.testing.assert_array_equal(*compiled.run([case]), ordered(case[:, 0], False))
    assert compiled.launches(case)[-1].kernel.startswith("sort_tiles")
