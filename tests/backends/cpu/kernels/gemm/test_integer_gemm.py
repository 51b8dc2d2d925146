"""Int16 accumulation and the exact Winograd forms, on data that would show any saturation or wrapping."""

import numpy as np
import pytest

from tensmith.backends.cpu.kernels.conv.winograd import ranked_forms
from tensmith.backends.cpu.kernels.conv.winograd_transforms import EXACT_FOUR_BY_FOUR, EXACT_TWO_BY_TWO
from tensmith.backends.cpu.passes.dot_products import use_dots
from tensmith.base.dtypes import int32
from tensmith.base.host import host_target
from tensmith.ir.expr.dots import BYTE_PAIRS, INT16_PAIRS
from tensmith.ir.graph.graph import ancestors, trace
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import cast
from tensmith.ops.products import conv, matmul
from tensmith.ops.quantization import centred
from tests.backends.cpu.kernels.conv.test_conv import convolve, windows_for
from tests.compiler.harness import SHAPED_TARGETS, check, tensor

on_targets = pytest.mark.parametrize(
    "target", [host_target(), SHAPED_TARGETS[1]], ids=["host", "neon-shaped"]
)


def with_dot(x, y, dot):
    y = use_dots(trace([x], {"y": y}), [dot], lambda *_: dot is INT16_PAIRS).outputs["y"]
    return y, next(node for node in ancestors([y]) if node.attributes.get("dot") is dot)


def weights(*shape):
    return np.random.default_rng(shape).normal(0, 40, shape).clip(-128, 127).astype(np.int8)


def activations(*shape):
    """Small, with bursts, so that some runs pass the test of their norms and some fail it."""
    rng = np.random.default_rng(shape)
    bursts = np.repeat(rng.random(np.prod(shape) // 24 + 1) < 0.05, 24)[: np.prod(shape)].reshape(shape)
    return np.where(bursts, 255, rng.integers(0, 40, shape)).astype(np.uint8)


@pytest.mark.parametrize(
    ("target", "rows"), [(host_target(), "m"), (SHAPED_TARGETS[1], "m"), (SHAPED_TARGETS[0], 2)]
)
def test_int16_accumulation_of_any_count_of_rows(target, rows):
    counts = (0, 1, 4, 8, 23) if rows == "m" else (rows,)
    x, w = tensor("x", rows, 283, dtype="uint8"), weights(283, 70)
    y, _ = with_dot(x, matmul(centred(x, None), centred(constant(w), None)), BYTE_PAIRS)
    check([x], y, lambda a: a.astype(int) @ w, [[activations(m, 283)] for m in counts], target, 0)


@on_targets
def test_int16_accumulation_is_exact_on_both_sides_of_each_bound(target):
    """A row that is a multiple of a column meets the Cauchy-Schwarz bound, so every multiple is tried."""
    sizes = np.array([127, -128, 90, -64, 33, -17, 127, -100, 127, -128, 100, -128])
    patterns = np.ones((len(sizes), 32))  # each is a pair of runs
    patterns[6:8, :16] = 0
    patterns[8:10] = np.arange(32) // 2 == 5  # two products, which saturate, in the upper half of a lane
    patterns[10:] = np.random.default_rng(0).random((2, 32))
    w = np.zeros((*patterns.shape, len(sizes)), np.int8)
    for place, size in enumerate(sizes):
        w[place, :, place] = np.rint(patterns[place] * size)
    w, x = w.reshape(patterns.size, -1), tensor("x", 1, patterns.size, dtype="uint8")
    y, _ = with_dot(x, matmul(centred(x, None), centred(constant(w), None)), BYTE_PAIRS)
    cases = [[np.rint(patterns * level).astype(np.uint8).reshape(1, -1)] for level in range(256)]
    check([x], y, lambda a: a.astype(int) @ w, cases, target, 0)


@on_targets
@pytest.mark.parametrize(("channels", "groups", "zero"), [(3, 1, 0), (6, 1, 0), (40, 2, 9), (64, 1, 0)])
def test_int16_accumulation_of_a_convolution(target, channels, groups, zero):
    x, w = tensor("x", 2, 9, 6, channels, dtype="uint8"), weights(3, 3, channels // groups, 38)
    geometry = (2, 1, (1, 1))
    left, windows = centred(x, constant(np.uint8(zero))), windows_for(x.shape, (3, 3), *geometry)
    y, _ = with_dot(x, conv(left, centred(constant(w), None), windows=windows, groups=groups), BYTE_PAIRS)
    check(
        [x],
        y,
        lambda a: convolve(a - float(zero), w, groups, *geometry),
        [[activations(*x.shape)]],
        target,
        0,
    )


def winograd_layer(shape, w, zero):
    x = tensor("x", *shape, dtype="uint8")
    left, right = centred(x, constant(np.uint8(zero))), cast(constant(w), dtype=int32)
    windows = windows_for(shape, (3, 3), 1, 1, (1, 1))
    return x, *with_dot(x, conv(left, right, windows=windows, groups=1), INT16_PAIRS)


@on_targets
@pytest.mark.parametrize(
    ("shape", "filters", "zero", "form"),
    [
        ((1, 24, 23, 113), 70, 0, EXACT_FOUR_BY_FOUR),
        ((1, 16, 16, 112), 64, 255, EXACT_FOUR_BY_FOUR),
        ((43, 2, 2, 112), 130, 100, EXACT_TWO_BY_TWO),
    ],
)
def test_integer_winograd_is_exact(target, shape, filters, zero, form):
    rng = np.random.default_rng(shape)
    w = rng.choice(np.array([-128, 127], np.int8), (3, 3, shape[-1], filters))
    w[..., 0], w[..., 1] = -128, 127  # which takes the results close to their limit
    x, y, product = winograd_layer(shape, w, zero)
    assert next(iter(ranked_forms(product, target).values())) is form
    cases = [[rng.choice(np.array([0, 255], np.uint8), shape)], [np.full(shape, 255 - zero, np.uint8)]]
    check([x], y, lambda a: convolve(a - float(zero), w, 1, 1, 1, (1, 1)), cases, target, 0)


@pytest.mark.parametrize(("channels", "value"), [(116, np.int8(-128)), (32, np.uint8(228))])
def test_weights_too_large_for_integer_winograd_are_multiplied_directly(channels, value):
    _, _, product = winograd_layer((1, 16, 16, channels), np.full((3, 3, channels, 64), value), 0)
    assert ranked_forms(product, host_target()) == {"direct": None}
