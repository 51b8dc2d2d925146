import itertools

import numpy as np
import pytest

from tensmith.base.dtypes import float32
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, maximum
from tensmith.ops.movement import transpose
from tensmith.ops.products import conv
from tensmith.ops.windows import Window
from tests.backends.cuda.kernels.compiled import Compiled, rounded
from tests.backends.cuda.kernels.gemm.test_tiles import assert_reads_well
from tests.compiler.harness import normal, tensor


def convolved(x, w, stride=1, dilation=1, padding=0, groups=1):
    """With nodes, the operator, and with arrays, its value by NumPy."""
    taps = w.shape[:-2]
    counts = [(n + 2 * padding - (t - 1) * dilation - 1) // stride + 1 for n, t in zip(x.shape[1:-1], taps)]
    if not isinstance(x, np.ndarray):
        windows = tuple(Window(t, n, stride, dilation, padding) for t, n in zip(taps, counts))
        return conv(x, w, windows=windows, groups=groups)
    x = np.pad(x, [(0, 0), *[(padding, padding)] * len(taps), (0, 0)])
    depth, filters, total = w.shape[-2], w.shape[-1], 0
    for tap in itertools.product(*map(range, taps)):
        part = x[:, *(slice(t * dilation, t * dilation + n * stride, stride) for t, n in zip(tap, counts))]
        part = part.reshape(*part.shape[:-1], groups, depth)
        total += np.einsum("...gc,cgf->...gf", part, w[tap].reshape(depth, groups, filters // groups))
    return total.reshape(x.shape[0], *counts, filters)


def check(shape, weight, *, fast=False, options=None, **geometry):
    x, w, bias = tensor("x", *shape), rounded(normal(*weight)), normal(weight[-1])
    y = maximum(add(convolved(x, constant(w), **geometry), constant(bias)), constant(0, float32))
    compiled = Compiled([x], y, fast=fast, **options or {})
    return compiled.check(
        lambda a: np.maximum(convolved(a, w, **geometry) + bias, 0), [rounded(normal(*shape))]
    )


@pytest.mark.parametrize("fast", [False, True], ids=["exact", "fast"])
def test_a_common_layer_reads_well(fast):
    compiled = check((1, 13, 11, 64), (3, 3, 64, 48), padding=1, fast=fast)
    assert_reads_well(*compiled.launches(normal(1, 13, 11, 64)))


@pytest.mark.parametrize("fast", [False, True], ids=["exact", "fast"])
@pytest.mark.parametrize(
    ("shape", "weight", "geometry"),
    [
        ((2, 37, 5), (4, 5, 7), {"stride": 3, "padding": 4}),
        ((1, 17, 19, 3), (7, 7, 3, 16), {"stride": 2, "padding": 3}),
        ((2, 9, 8, 12), (3, 2, 6, 34), {"dilation": 2, "padding": 1, "groups": 2}),
        ((1, 5, 4, 6, 8), (3, 3, 3, 8, 9), {"padding": 1}),
        ((1, 2, 2, 20), (3, 3, 20, 9), {"padding": 1}),
        ((1, 9, 7, 1), (3, 3, 1, 8), {"padding": 2}),
    ],
    ids=str,
)
def test_any_rank_stride_dilation_padding_and_groups(shape, weight, geometry, fast):
    check(shape, weight, fast=fast, **geometry)


@pytest.mark.parametrize(
    ("weight", "geometry"), [((7, 7), {"stride": 2, "padding": 3}), ((8, 8), {"stride": 8})]
)
def test_three_channels_are_copied_as_vectors(weight, geometry):
    x, w = tensor("x", 1, 3, 24, 32), rounded(normal(*weight, 3, 16))
    compiled = Compiled([x], convolved(transpose(x, order=(0, 2, 3, 1)), constant(w), **geometry))
    compiled.check(lambda a: convolved(a.transpose(0, 2, 3, 1), w, **geometry), [normal(1, 3, 24, 32)])
    assert len(compiled.ptx) == 2 and "cp.async.ca" not in compiled.ptx[1]


@pytest.mark.parametrize("groups", [1, 8])
def test_symbolic_images_and_weights_that_are_inputs(groups):
    x, w = tensor("x", "n", "h", "w", 8), tensor("w", 3, 3, 8 // groups, 8)
    geometry = {"stride": 2, "padding": 2, "groups": groups}
    sizes = [(0, 3, 3), (1, 0, 2), (1, 1, 1), (2, 7, 13)]
    cases = [[normal(*size, 8), normal(*w.shape)] for size in sizes]
    Compiled([x, w], convolved(x, w, **geometry)).check(lambda a, b: convolved(a, b, **geometry), *cases)


@pytest.mark.parametrize(("channels", "groups"), [(5, 1), (16, 1), (16, 16)])
def test_a_float16_model_is_one_kernel_unless_it_is_thin(channels, groups):
    x = tensor("x", 1, 6, 7, channels, dtype="float16")
    values, w = (
        np.rint(normal(*shape) * 3).astype(np.float16) for shape in (x.shape, (3, 3, channels // groups, 16))
    )
    compiled = Compiled([x], convolved(x, constant(w), padding=1, groups=groups))
    compiled.check(lambda a: convolved(a, w, padding=1, groups=groups), [values], tolerance=0)
    assert ["mma.sync" in text for text in compiled.ptx] == [groups == 1]


@pytest.mark.parametrize("pixels", [1, 2, 4])
def test_depthwise_reads_whole_sectors(pixels):
    compiled = check((1, 9, 11, 32), (3, 3, 1, 32), padding=1, groups=32, options={"pixels": pixels})
    (launch,) = compiled.launches(normal(1, 9, 11, 32))
    assert launch.used_bytes >= 0.9 * launch.fetched_bytes


@pytest.mark.parametrize(
    ("shape", "weight", "geometry"),
    [
        ((2, 9, 10, 7), (3, 3, 1, 7), {"stride": 2, "groups": 7}),
        ((1, 8, 9, 6), (7, 7, 1, 6), {"padding": 3, "groups": 6}),
        ((1, 67, 4), (31, 1, 8), {"dilation": 2, "padding": 5, "groups": 4}),
        ((1, 5, 6, 16), (3, 3, 4, 16), {"padding": 1, "groups": 4}),
    ],
    ids=str,
)
def test_small_groups(shape, weight, geometry):
    check(shape, weight, options={"pixels": 4}, **geometry)
