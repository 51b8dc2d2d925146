import numpy as np
import pytest

from tensmith.ir.expr.size import symbol
from tensmith.ops.data_sizes import compact
from tensmith.ops.ordering import scan
from tests.backends.cuda.kernels.compiled import ORDERS, Compiled
from tests.compiler.harness import normal, tensor

ORACLES = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "log_sum_exp": np.logaddexp,
}


def test_a_long_sum_is_shared_by_blocks_and_accurate():
    x, terms = tensor("x", "n"), np.full(50_003, 0.7, np.float32)
    compiled = Compiled([x], scan(x, combiner="sum"))
    cases = [[terms[:n]] for n in (0, 1, 1023, 1025, len(terms))]
    for (case,), actual in zip(cases, compiled.run(*cases)):
        np.testing.assert_allclose(actual, case.cumsum(dtype=float), rtol=1e-7)
    assert [launch.blocks for launch in compiled.launches(terms)] == [2, 3]


@pytest.mark.parametrize("combiner", ORACLES)
@pytest.mark.parametrize(("shape", "axis"), [((9, 129), 1), ((2, 331, 5), 1), ((33_001,), 0)], ids=str)
def test_each_combiner_along_and_across_memory(combiner, shape, axis):
    x, case = tensor("x", *shape), 1 + normal(*shape) / 100
    case.flat[-case.size // 4] = np.nan
    with np.errstate(invalid="ignore"):
        compiled = Compiled([x], scan(x, combiner=combiner, axis=axis))
        compiled.check(lambda a: ORACLES[combiner].accumulate(a, axis), [case], tolerance=3e-5)


@pytest.mark.parametrize(
    ("dtype", "length"), [("int8", 17), ("int64", 16), ("uint32", 127), ("float16", 128)]
)
def test_other_types(dtype, length):
    x, case = tensor("x", "rows", length, dtype=dtype), (abs(normal(7, length)) * 9).round().astype(dtype)
    (actual,) = Compiled([x], scan(x, combiner="sum")).run([case])
    np.testing.assert_array_equal(actual, case.astype(int).cumsum(1).astype(dtype), strict=True)


def test_a_product_stays_zero_whatever_follows():
    x, case = tensor("x", 300), np.full(300, 1e10, np.float32)
    case[0] = 0
    assert not Compiled([x], scan(x, combiner="prod")).run([case])[0].any()


@pytest.mark.parametrize("order", ORDERS)
def test_compaction(order):
    mask, room = tensor("mask", "n", dtype="bool"), tensor("room", "count")
    masks = [normal(n) > bar for n in (0, 1, 31, 1024, 1025, 49_157) for bar in (-9, 1, 9)]
    cases = [[each, np.zeros(each.sum(), np.float32)] for each in masks]
    results = Compiled([mask, room], compact(mask, count=symbol("count"))).run(*cases, order=order)
    for each, actual in zip(masks, results):
        np.testing.assert_array_equal(actual, np.flatnonzero(each), strict=True)
