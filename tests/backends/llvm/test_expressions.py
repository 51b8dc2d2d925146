"""Every primitive and cast agrees with NumPy, for every type."""

import itertools
import operator

import numpy as np
import pytest

from tensmith.base.dtypes import TENSOR_DTYPES, float32, int32, int64, pointer, uint32, uint64
from tensmith.ir.expr import scalar
from tensmith.ir.expr.scalar import Const, bitcast, cast, iota, primitive, select, shuffle, splat
from tests.native import HOST_TARGETS, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = list(TENSOR_DTYPES.values())
on_layouts = pytest.mark.parametrize(
    ("target", "lanes"),
    [(HOST_TARGETS[0], 1), *((target, target.vector_bytes // 4) for target in HOST_TARGETS)],
    ids=lambda value: getattr(value, "name", value),
)


def samples(dtype):
    if dtype.is_float:
        edges = [0, -0.0, 1, -1, 0.5, -2.75, 127.9, 255.5, 1e-40, 3e9, -3e9, 1e19, np.inf, -np.inf, np.nan]
        return np.array(edges).astype(dtype.numpy)
    low, high = dtype.limits
    edges = [0, 1, -1, 2, 7, -7, 100, low, low + 1, high, high - 1, high // 2 + 1, high // 3]
    return np.array([edge for edge in edges if low <= edge <= high], dtype.numpy)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(samples(dtype), samples(dtype))]


def assert_same(actual, expected, label):
    assert actual.dtype == expected.dtype, label
    if actual.dtype.kind not in "biu":
        actual, expected = actual.astype(float), expected.astype(float)
        assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all(), label
    np.testing.assert_array_equal(actual, expected, err_msg=str(label))


def operations(dtype):
    """Each operation by name, on expressions and then on arrays."""
    both = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
    if dtype.kind != "bool":
        both |= {name: getattr(operator, name) for name in ("add", "sub", "mul")}
        both |= {"neg": lambda a, b: -a, "abs": lambda a, b: abs(a), "constants": lambda a, b: 3 - a * 2}
    if dtype.is_float:
        both["div"] = operator.truediv
    else:
        both |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": lambda a, b: ~a}
    if dtype.is_integer:
        both |= {"shl": lambda a, b: a << (b & dtype.bits - 1), "shr": lambda a, b: a >> (b & dtype.bits - 1)}
    table = {name: (function, function) for name, function in both.items()}
    table["eq"], table["ne"] = (scalar.equal, np.equal), (scalar.not_equal, np.not_equal)
    table["max"] = scalar.larger, lambda a, b: np.where(a < b, b, a)
    table["min"] = scalar.smaller, lambda a, b: np.where(b < a, b, a)
    table["select"] = lambda a, b: select(a <= b, a, 1), lambda a, b: np.where(a <= b, a, a.dtype.type(1))
    if dtype.kind != "bool":
        table["fma"] = lambda a, b: scalar.fma(a, 2, b), lambda a, b: a * 2 + b
    if dtype.is_float:
        table["sqrt"] = lambda a, b: primitive("sqrt", a), lambda a, b: np.sqrt(a)
    return table


@on_layouts
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if not dtype.is_half], ids=str)
def test_operations(dtype, target, lanes):
    table, inputs = operations(dtype), pairs(dtype)
    results = evaluate(lambda a, b: [f(a, b) for f, _ in table.values()], *inputs, target=target, lanes=lanes)
    for (name, (_, oracle)), result in zip(table.items(), results):
        assert_same(result, oracle(*inputs), name)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.is_integer], ids=str)
def test_integer_division_rounds_toward_zero(dtype, lanes):
    a, b = pairs(dtype)
    defined = (b != 0) & ((a != dtype.limits[0]) | (b != -1))
    a, b = a[defined], b[defined]
    quotient, rest = evaluate(lambda a, b: [a / b, a % b], a, b, target=HOST_TARGETS[-1], lanes=lanes)
    assert_same(rest, np.fmod(a, b), "rem")
    assert_same(quotient, (a - rest) // b, "div")


@on_layouts
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts(source, target, lanes):
    x = samples(source)
    results = evaluate(lambda value: [cast(value, dtype) for dtype in DTYPES], x, target=target, lanes=lanes)
    for dtype, result in zip(DTYPES, results):
        defined = np.ones(len(x), bool)
        if source.is_float and dtype.is_integer:
            defined = (x.astype(float) > dtype.limits[0] - 1) & (x.astype(float) < dtype.limits[1] + 1)
        assert_same(result[defined], x[defined].astype(dtype.numpy), dtype)


@pytest.mark.parametrize("lanes", [1, 4])
def test_constants_of_every_type(lanes):
    cases = [(dtype, value) for dtype in DTYPES for value in samples(dtype)]
    constants = [Const(value, dtype, lanes) for dtype, value in cases]
    results = evaluate(lambda _: constants, np.zeros(1), target=HOST_TARGETS[0], lanes=lanes)
    for (dtype, value), result in zip(cases, results):
        assert_same(result, np.array([value]), dtype)


def test_a_cast_constant_equals_the_cast_at_run_time():
    awkward = {int64: [2**60 + 2**36 + 1], int32: [2**24 + 2**16 + 1], float32: [1 + 2**-8 + 2**-20]}
    for source, dtype in itertools.product(awkward, [dtype for dtype in DTYPES if dtype.is_float]):
        x = np.array(awkward[source], source.numpy)
        folded = cast(Const(x[0], source), dtype)
        results = evaluate(lambda v, f=folded: [f, cast(v, f.dtype)], x, target=HOST_TARGETS[0], lanes=1)
        assert_same(*results, (source, dtype))


@on_layouts
def test_bitcasts_keep_the_bits(target, lanes):
    def build(x, address):
        return [bitcast(x, uint32), bitcast(scalar.advance(bitcast(address, pointer), 3, 8), uint64)]

    x = samples(float32)
    bits, address = evaluate(build, x, np.arange(len(x)), target=target, lanes=lanes)
    assert_same(bits, x.view(np.uint32), "float")
    assert_same(address, np.arange(len(x), dtype=np.uint64) + 24, "pointer")


def test_lanes_can_be_numbered_picked_and_broadcast():
    def build(a, b):
        first, last = shuffle([0], a), shuffle([7], a, b)
        return [
            iota(4, int32),
            shuffle([7, 0, 2, 5], a, b),
            splat(last, 4),
            shuffle([1, 0, 0, 1], first, last),
        ]

    a = np.arange(10, 14, dtype=np.int32)
    results = evaluate(build, a, a + 10, target=HOST_TARGETS[-1], lanes=4)
    assert np.array(results).tolist() == [[0, 1, 2, 3], [23, 10, 12, 21], [23] * 4, [23, 10, 10, 23]]


def test_an_expression_may_be_deeper_than_the_stack():
    (result,) = evaluate(lambda x: [sum([x] * 3000)], np.arange(4), target=HOST_TARGETS[0], lanes=1)
    assert result.tolist() == [0, 3000, 6000, 9000]
