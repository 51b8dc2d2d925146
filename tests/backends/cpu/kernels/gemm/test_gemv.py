import numpy as np
import pytest

from tensmith.base.dtypes import float32
from tensmith.ops.elementwise import add
from tensmith.ops.movement import transpose
from tensmith.ops.precision import convert
from tensmith.ops.products import matmul
from tests.compiler.harness import HOST_TARGETS, check, normal, on_targets, tensor


def check_product(target, m, k, n, transposed, batch=(), dtype="float32"):
    """With a matrix that is an input, and an epilogue."""
    stored = (*batch, n, k) if transposed else (*batch, k, n)
    x, w, bias = tensor("x", *batch, m, k), tensor("w", *stored, dtype=dtype), tensor("bias", n)
    right = transpose(w, order=(*range(len(batch)), len(batch) + 1, len(batch))) if transposed else w
    y = add(matmul(x, convert(right, float32)), bias)

    def oracle(a, b, c):
        return a @ (b.swapaxes(-1, -2) if transposed else b).astype(np.float32) + c

    case = [normal(*batch, m, k), normal(*stored).astype(dtype), normal(n)]
    assert len(check([x, w, bias], y, oracle, [case], target)) == 1


@on_targets
@pytest.mark.parametrize("transposed", [False, True])
def test_a_few_rows_with_tails_on_both_sides(target, transposed):
    check_product(target, 3, 131, 67, transposed)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 32, 32), (1, 70, 4099), (4, 1500, 33), (20, 1500, 200)])
def test_long_matrices_are_split_among_tasks(m, k, n, transposed):
    check_product(HOST_TARGETS[-1], m, k, n, transposed)


@pytest.mark.parametrize("transposed", [False, True])
def test_batches_of_matrices_that_are_widened_as_they_are_read(transposed):
    check_product(HOST_TARGETS[-1], 2, 150, 40, transposed, batch=(3,), dtype="float16")
