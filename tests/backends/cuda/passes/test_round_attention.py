import pytest

from tensmith.base.dtypes import float32
from tensmith.ir.graph.node import constant
from tensmith.ops.attention import attend, split_heads
from tensmith.ops.elementwise import add, mul
from tensmith.ops.products import matmul
from tests.backends.cpu.kernels.attention.test_attention import expected, plain
from tests.backends.cuda.kernels.compiled import Compiled, gpu_target, rounded
from tests.compiler.harness import normal, program_of, tensor

WEIGHTS = rounded(normal(3, 24, 32) / 5)


def projections(x, widths=(32, 32, 32)):
    return [split_heads(matmul(x, constant(w[:, :n], x.dtype)), 2) for w, n in zip(WEIGHTS, widths)]


def operand_types(program):
    (call,) = (call for call in program.calls if call.name == "attention")
    return {str(buffer.dtype) for buffer in call.buffers[:-1] if buffer.name != "%shared"}


def test_projections_are_written_rounded_and_their_scales_move_to_the_scores():
    x = tensor("x", 1, 37, 24)
    q, k, v = projections(x)
    result = attend(mul(q, constant(0.5, float32)), mul(constant(0.3, float32), k), v).result
    program = program_of([x], result, target=gpu_target(fast=True))
    assert len(program.calls) == 2 and operand_types(program) == {"bfloat16"}

    def oracle(a):
        q, k, v = (rounded(a @ w).reshape(1, 37, 2, 16).swapaxes(1, 2).astype(float) for w in WEIGHTS)
        return expected(q * 0.15, k, v)

    Compiled([x], result, fast=True).check(oracle, [rounded(normal(1, 37, 24))], tolerance=4e-3)


def test_what_others_read_is_not_rounded():
    x = tensor("x", 1, 37, 24)
    q, k, v = projections(x)
    assert operand_types(program_of([x], attend(q, k, v).result, k, target=gpu_target(fast=True))) == {
        "float32"
    }


@pytest.mark.parametrize(
    ("dtype", "fast", "stored"), [("float16", False, "float16"), ("float32", True, "bfloat16")]
)
def test_a_projection_leaves_the_widening_to_attention(dtype, fast, stored):
    x = tensor("x", 1, 37, 24, dtype=dtype)
    result = attend(*projections(x, (8, 8, 12))).result
    assert operand_types(program_of([x], result, target=gpu_target(fast=fast))) == {stored}


@pytest.mark.parametrize(("batch", "searches"), [(1, False), (64, True)])
def test_an_additive_mask_is_searched_only_for_many_scores(batch, searches):
    inputs = q, k, v, bias = [
        *(tensor(name, batch, 4, 128, 8) for name in "qkv"),
        tensor("bias", batch, 1, 1, 128),
    ]
    program = program_of(inputs, plain(q, k, v, lambda scores: add(scores, bias)), target=gpu_target())
    assert (len(program.calls) > 1) == searches
