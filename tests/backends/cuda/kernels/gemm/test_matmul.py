import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from tensmith.base.dtypes import float32
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, maximum, mul
from tensmith.ops.movement import reshape, slice_, transpose
from tensmith.ops.products import matmul
from tests.backends.cuda.kernels.compiled import Compiled, rounded
from tests.compiler.harness import normal, tensor

in_each_precision = pytest.mark.parametrize("fast", [False, True], ids=["exact", "fast"])


def numbers(*shape):
    return rounded(normal(*shape))


def flipped(node):
    return transpose(node, order=(1, 0))


@in_each_precision
@pytest.mark.parametrize(("k", "n"), [(72, 68), (1, 1), (131, 33), (514, 127)])
def test_weights_with_any_number_of_rows(k, n, fast):
    x, w, bias = tensor("x", "m", k), numbers(k, n), normal(n)
    y = maximum(add(matmul(x, constant(w)), constant(bias)), constant(0, float32))
    cases = [[numbers(m, k)] for m in (0, 1, 4, 5, 15, 17, 63, 64, 65, 131)]
    assert len(Compiled([x], y, fast=fast).check(lambda a: np.maximum(a @ w + bias, 0), *cases).ptx) == 1


@pytest.mark.parametrize(("fast", "transposed"), [(False, False), (False, True), (True, False)])
def test_every_size_symbolic(fast, transposed):
    a, b = tensor("a", "m", "k"), tensor("b", "n", "k") if transposed else tensor("b", "k", "n")
    sizes = [*itertools.product((0, 1, 33), (0, 1, 17), (0, 1, 31)), (130, 300, 67), (3, 5003, 40)]
    cases = [[numbers(m, k), numbers(n, k) if transposed else numbers(k, n)] for m, k, n in sizes]
    y = matmul(a, flipped(b) if transposed else b)
    Compiled([a, b], y, fast=fast).check(lambda p, q: p @ (q.T if transposed else q), *cases)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batches", "rows and columns", "depth"])
def test_a_size_far_below_its_symbol(axis):
    def shape(size):
        return [size if at == axis else 5 for at in range(3)]

    def oracle(array):
        rest = np.delete(array, range(5000), axis)
        return rest @ rest.swapaxes(1, 2)

    x = tensor("x", *shape("n"))
    rest = slice_(x, axis=axis, start=5000, count=x.shape[axis] - 5000)
    Compiled([x], matmul(rest, transpose(rest, order=(0, 2, 1)))).check(oracle, [normal(*shape(5007))])


@pytest.mark.parametrize(
    ("left", "right"), [((2, 3, 5, 7), (7, 9)), ((2, 1, 5, 8), (3, 8, 36)), ((2, 3, 1, 12), (2, 1, 12, 8))]
)
def test_batches_broadcast(left, right):
    a, b, weight = tensor("a", *left), tensor("b", *right), normal(*right)
    Compiled([a, b], matmul(a, b)).check(np.matmul, [normal(*left), weight])
    Compiled([a], matmul(a, constant(weight))).check(lambda x: x @ weight, [normal(*left)])


@pytest.mark.parametrize("dtype", ["float64", "int8", "uint16", "int32", "int64"])
def test_other_types(dtype):
    a, b = tensor("a", 37, 48, dtype=dtype), tensor("b", 48, 19, dtype=dtype)
    case = [np.rint(normal(*shape) * 40).astype(int).astype(dtype) for shape in ((37, 48), (48, 19))]
    assert_array_equal(*Compiled([a, b], matmul(a, b)).run(case), np.matmul(*case), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(("k", "n", "transposed"), [(72, 40, False), (36, 34, True), (31, 17, False)])
def test_16_bit_floats_use_tensor_cores_and_round_once(dtype, k, n, transposed):
    name, shape = np.dtype(dtype).name, (n, k) if transposed else (k, n)
    a, b = tensor("a", 35, k, dtype=name), tensor("b", *shape, dtype=name)
    x, w = (np.rint(normal(*each) * 9).astype(dtype) for each in ((35, k), shape))
    compiled = Compiled([a, b], matmul(a, flipped(b) if transposed else b))
    expected = x.astype(float) @ (w.T if transposed else w).astype(float)
    assert compiled.run([x, w])[0].tobytes() == expected.astype(dtype).tobytes()
    assert ["mma.sync" in text for text in compiled.ptx] == [True]


def test_exact_keeps_every_bit_and_fast_rounds_to_nearest():
    x, values, eye = tensor("x", 32, 32), normal(32, 32), constant(np.eye(32), float32)
    assert_array_equal(*Compiled([x], matmul(x, eye)).run([values]), values)
    assert_array_equal(*Compiled([x], matmul(x, eye), fast=True).run([values]), rounded(values))


@in_each_precision
def test_views_join_the_loads_and_stores(fast):
    x, w = tensor("x", "b", "s", 40), numbers(24, 32)
    y = matmul(slice_(x, axis=2, start=3, count=24), constant(w))
    y = transpose(reshape(y, shape=(*x.shape[:2], 2, 16)), order=(0, 2, 1, 3))

    def oracle(a):
        return (a[..., 3:27] @ w).reshape(*a.shape[:2], 2, 16).transpose(0, 2, 1, 3)

    assert len(Compiled([x], y, fast=fast).check(oracle, [numbers(1, 1, 40)], [numbers(3, 7, 40)]).ptx) == 1


def test_a_right_operand_is_computed_as_it_is_loaded():
    a, b, c = tensor("a", 19, 21), tensor("b", 21, 36), tensor("c", 19, 36)
    y = add(matmul(a, mul(add(b, constant(1, float32)), b)), c)
    case = [normal(19, 21), normal(21, 36), normal(19, 36)]
    assert len(Compiled([a, b, c], y).check(lambda p, q, r: p @ ((q + 1) * q) + r, case).ptx) == 1


@in_each_precision
def test_infinities_stay_in_their_own_rows_and_columns(fast):
    x, w = np.ones((9, 21), np.float32), np.ones((21, 13), np.float32)
    x[0, 0] = x[8, 20] = w[0, 0] = w[20, 12] = np.inf
    a, b = tensor("a", *x.shape), tensor("b", *w.shape)
    expected = (x[:, :, None] * w).sum(1)
    assert_array_equal(*Compiled([a, b], matmul(a, b), fast=fast).run([x, w]), expected)


@pytest.mark.parametrize(("depth", "options"), [(200_003, {}), ("k", {"splits": 1})])
def test_a_very_long_sum_stays_accurate(depth, options):
    a, b = tensor("a", 3, depth), tensor("b", depth, 3)
    case = [np.full(shape, 0.7, np.float32) for shape in ((3, 200_003), (200_003, 3))]
    assert_allclose(*Compiled([a, b], matmul(a, b), **options).run(case), 0.49 * 200_003, rtol=1e-5)
