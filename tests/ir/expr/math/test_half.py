import numpy as np
import pytest

from tensmith.base.dtypes import bfloat16, float16, float32, float64, int32, int64, uint32, uint64
from tensmith.ir.expr.scalar import cast
from tests.native import evaluate, on_host_targets

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
on_halves = pytest.mark.parametrize("half", [float16, bfloat16], ids=str)


def converted(x, dtype, target):
    return evaluate(lambda value: [cast(value, dtype)], x, target=target, lanes=8)[0]


def assert_same_bits(actual, expected):
    nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), nan)
    np.testing.assert_array_equal(*(x[~nan].view(f"u{x.itemsize}") for x in (actual, expected)))


@on_host_targets
@on_halves
def test_every_value_widens_exactly_and_narrows_back(half, target):
    x = np.arange(2**16, dtype=np.uint16).view(half.numpy)
    wide = converted(x, float32, target)
    assert_same_bits(wide, x.astype(np.float32))
    assert_same_bits(converted(wide, half, target), x)


@on_host_targets
@on_halves
def test_any_float32_narrows_as_in_numpy(half, target):
    bits = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)
    bits[:4] = 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F7FFFFF  # where a careless carry changes the class
    x = bits.view(np.float32)
    assert_same_bits(converted(x, half, target), x.astype(half.numpy))


@on_host_targets
@on_halves
@pytest.mark.parametrize("source", [float32, float64, int32, uint32, int64, uint64], ids=str)
def test_every_tie_goes_to_even_and_its_neighbours_do_not(source, half, target):
    below = np.arange(np.array(np.inf, half.numpy).view(np.uint16), dtype=np.uint16)
    values = below.view(half.numpy).astype(float)
    steps = np.diff(values)
    ties = values + np.append(steps, steps[-1]) / 2
    if source.is_float:
        ties = ties.astype(source.numpy)
        x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf)])
    else:
        fits = (ties > 2048) & (ties < source.limits[1])
        below, ties = below[fits], ties[fits].astype(source.numpy)
        x = np.concatenate([ties - 1, ties, ties + 1])
    bits = np.concatenate([below, below + below % 2, below + 1])
    if source.kind != "uint":
        x, bits = np.concatenate([x, -x]), np.concatenate([bits, bits | 0x8000])
    np.testing.assert_array_equal(converted(x, half, target).view(np.uint16), bits)
