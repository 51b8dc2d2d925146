import numpy as np
import pytest

from tensmith.base.errors import InputError
from tensmith.ops.scatter import scatter_nd
from tests.backends.cuda.kernels.compiled import ORDERS, Compiled
from tests.compiler.harness import normal, tensor

COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def compiled_scatter(count, width, combiner, dtype="float32"):
    x, rows = tensor("x", "height", width, dtype=dtype), tensor("rows", count, 1, dtype="int64")
    updates = tensor("updates", count, width, dtype=dtype)
    return Compiled([x, rows, updates], scatter_nd(x, rows, updates, combiner))


def case(height, count, width, dtype="float32"):
    rows = np.random.default_rng(count).integers(-height, height, (count, 1))
    x, updates = (
        ((1 + normal(n, width) / 9) * (1 if "float" in dtype else 99)).astype(dtype) for n in (height, count)
    )
    return [x, rows, updates]


def check(compiled, combiner, *cases):
    """To the bit, so the updates must be applied in order."""
    for order in ORDERS:
        for (x, rows, updates), actual in zip(cases, compiled.run(*cases, order=order)):
            expected = x.copy()
            for (row,), update in zip(rows, updates):
                expected[row] = update if combiner is None else COMBINERS[combiner](expected[row], update)
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("combiner", [None, *COMBINERS])
@pytest.mark.parametrize("count", [128, 129])
def test_updates_to_one_row_apply_in_order(count, combiner):
    cases = [case(height, count, 5) for height in (1, 41, 1000)]
    cases[1][2][7, 1] = np.nan
    check(compiled_scatter(count, 5, combiner), combiner, *cases)


@pytest.mark.parametrize("combiner", [None, "sum"])
def test_any_count_and_width(combiner):
    sizes = [(3, 0, 2), (3, 2, 0), (1, 1, 1), (9, 31, 33), (700, 2049, 1)]
    check(compiled_scatter("count", "width", combiner), combiner, *(case(*size) for size in sizes))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64", "float64"])
def test_sums_of_other_types(dtype):
    check(compiled_scatter(300, 2, "sum", dtype), "sum", case(7, 300, 2, dtype))


@pytest.mark.parametrize(("height", "bad"), [(5, 5), (5, -6), (0, 0)])
def test_a_bad_index_raises(height, bad):
    with pytest.raises(InputError, match=f"index {bad} is out of range for an axis of size {height}"):
        compiled_scatter(2, 3, None).run([normal(height, 3), np.array([[0], [bad]]), normal(2, 3)])
