import numpy as np
import pytest

from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, mul, tanh
from tensmith.ops.movement import reshape
from tensmith.ops.products import matmul
from tests.backends.cuda.kernels.compiled import Compiled, gpu_target
from tests.compiler.harness import normal, program_of, tensor


def products(x, y):
    return sum(call.name.startswith("matmul") for call in program_of([x], y, target=gpu_target()).calls)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_three_projections_are_one_product(dtype):
    random, x = np.random.default_rng(0), tensor("x", "m", 8, dtype=dtype)
    layers = [[random.integers(-1, 2, shape).astype(dtype) for shape in ((8, n), (n,))] for n in (32, 16, 16)]
    q, k, v = (
        reshape(add(constant(b), matmul(x, constant(w))), shape=(x.shape[0], len(b) // 16, 16))
        for w, b in layers
    )
    y = add(mul(q, k), v)

    def oracle(a):
        q, k, v = ((a @ w + b).reshape(len(a), -1, 16) for w, b in layers)
        return q * k + v

    Compiled([x], y).check(oracle, [random.integers(-2, 3, (5, 8)).astype(dtype)], tolerance=0)
    assert products(x, y) == 1


def test_products_with_epilogues_of_their_own_stay_apart():
    x = tensor("x", 5, 8)
    q, k, v = (matmul(x, constant(normal(8, 16) + n)) for n in range(3))
    assert products(x, add(mul(tanh(q), k), v)) == 3
