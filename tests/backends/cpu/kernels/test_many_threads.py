"""More threads get more tasks, and the same bits."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith import lang
from tensmith.base.host import host_target
from tensmith.compiler.vm.program import THREADS
from tensmith.ir.expr.size import atom_of, substitute
from tensmith.ir.graph.node import constant
from tensmith.ops.attention import attend
from tensmith.ops.products import conv, matmul
from tests.backends.cpu.kernels.attention.test_attention import causal, expected, hiding, within
from tests.backends.cpu.kernels.conv.test_conv import convolve, windows_for
from tests.compiler.harness import assert_close, normal, program_of, run_program, tensor

COUNTS = 1, 2, 3, 7, 16, 64, 1024


def winograd():
    x, w = tensor("x", 1, 27, 29, 32), normal(3, 3, 32, 96)
    y = conv(x, constant(w), windows=windows_for(x.shape, (3, 3), 1, 1, (1, 1)), groups=1)
    return x, y, lambda array: convolve(array, w, 1, 1, 1, (1, 1))


def gemm(depth):
    x, w = tensor("x", 37, depth), normal(depth, 200)
    return x, matmul(x, constant(w)), lambda array: array.astype(np.float64) @ w


def attention():
    x = tensor("x", 1, 3, 101, 24)
    y = attend(x, x, x, allowed=causal(x, x, 40)).result
    return x, y, lambda array: expected(array, array, array, hiding(within(101, 101, 40)))


@pytest.mark.parametrize(
    "make",
    [winograd, lambda: gemm(32), lambda: gemm(9000), attention],
    ids=["winograd", "nc", "kc", "attention"],
)
def test_a_kernel_is_cut_finer_for_more_threads(make):
    (x, y, oracle), target = make(), replace(host_target(), l2_bytes=1 << 18)
    program, array = program_of([x], y, target=target), normal(*x.shape)
    (first,), *others = run_program(program, [[array]], target, COUNTS)
    assert_close(first, oracle(array), 1e-4)
    assert all(np.array_equal(first, each) for (each,) in others)
    few, many = (substitute(program.calls[-1].tasks, {atom_of(THREADS): count}) for count in (1, 1024))
    assert many >= 2 * few


def test_a_model_follows_a_change_of_threads_between_runs():
    x, w = lang.var("x", (8, 256)), normal(256, 512)
    feeds = {"x": normal(8, 256)}
    with tensmith.compile(lang.function([x], x @ lang.const(w))) as model:
        try:
            for count in 1, 5, 2:
                tensmith.threads.configure(count)
                assert_close(model.run(feeds)[0], feeds["x"] @ w)
        finally:
            tensmith.threads.configure(None)
