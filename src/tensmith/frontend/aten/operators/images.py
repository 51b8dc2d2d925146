"""Convolution, pooling and resampling, in one to three dimensions."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensmith.base.dtypes import float32, float64, int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, converts
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node
from tensmith.ops import interpolation
from tensmith.ops.convolution import conv_transpose, overlap_add
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import add, div, floor, minimum, mul
from tensmith.ops.indexing import gather
from tensmith.ops.movement import channels_first, channels_last, reshaped, transpose
from tensmith.ops.pooling import adaptive_mean, average_pool, place_in_window
from tensmith.ops.precision import convert, rounds_once, widen
from tensmith.ops.products import conv
from tensmith.ops.reduction import mean
from tensmith.ops.resize import Method, Scaling, resize
from tensmith.ops.windows import Window, pool

Sizes = Sequence[Any] | int


def _each(values: Sizes, rank: int) -> list[Any]:
    """One value may stand for every axis."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed


def _windows(
    counts: Shape, sizes: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes
) -> tuple[Window, ...]:
    columns = (_each(values, len(counts)) for values in (sizes, counts, strides or sizes, dilations, pads))
    return tuple(Window(*row) for row in zip(*columns))


def _rank(call: AtenCall) -> int:
    """The operator's name says how many axes of space it has."""
    return int(re.findall(r"(\d)d", str(call.node.target))[0])


def _on_images(call: AtenCall, x: Node, apply: Callable[[Node], Node]) -> Node:
    """`apply` is given a channels-last batch, even for a lone image."""
    batch = reshaped(x, (1, *x.shape)) if x.rank == _rank(call) + 1 else x
    return reshaped(channels_first(apply(channels_last(batch))), call.shape)


@converts("convolution")
@rounds_once
def convolution(call: AtenCall, x: Node, w: Node, bias: Node | None, *settings: Any) -> Node:
    strides, pads, dilations, transposed, _, groups = settings
    space = call.shape[2:]
    windows = _windows(x.shape[2:] if transposed else space, w.shape[2:], strides, dilations, pads)
    if transposed:
        result = conv_transpose(channels_last(x), w, windows, space, groups)
    else:
        weights = transpose(w, order=(*range(2, w.rank), 1, 0))
        result = conv(channels_last(x), weights, windows=windows, groups=groups)
    return channels_first(result if bias is None else add(result, bias))


@converts("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    call: AtenCall,
    x: Node,
    sizes: Sizes,
    strides: Sizes = (),
    pads: Sizes = 0,
    dilations: Sizes = 1,
    ceil: bool = False,
) -> list[Node]:
    windows = _windows(call.shape[-_rank(call) :], sizes, strides, dilations, pads)

    def maxima(image: Node) -> Node:
        return pool(image, combiner="max", windows=windows)

    def places(image: Node) -> Node:
        return place_in_window(image, maxima(image), windows=windows)

    return [_on_images(call, x, maxima), _on_images(call, x, places)]


@converts("avg_pool1d", "avg_pool2d", "avg_pool3d")
@rounds_once
def avg_pool(
    call: AtenCall,
    x: Node,
    sizes: Sizes,
    strides: Sizes = (),
    pads: Sizes = 0,
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    windows = _windows(call.shape[-_rank(call) :], sizes, strides, 1, pads)
    if divisor is not None:
        sums = _on_images(call, x, lambda image: pool(image, combiner="sum", windows=windows))
        return div(sums, scalar(divisor, x.dtype))
    padding = tuple(window.before for window in windows) if counts_padding else None
    return _on_images(call, x, lambda image: average_pool(image, windows, padding))


@converts("adaptive_avg_pool1d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
@rounds_once
def adaptive_avg_pool(call: AtenCall, x: Node, sizes: Sizes) -> Node:
    axes = tuple(range(x.rank - _rank(call), x.rank))
    if all(call.shape[axis] == 1 for axis in axes):
        return mean(x, axes)
    for axis in axes:
        x = adaptive_mean(x, axis=axis, count=call.shape[axis])
    return x


@converts("col2im")
def columns_to_image(call: AtenCall, x: Node, space: Sizes, sizes: Sizes, *settings: Sizes) -> Node:
    dilations, pads, strides = settings
    *batch, channels, height, width = call.shape
    windows = tuple(
        replace(w, count=(extent + 2 * w.before - (w.size - 1) * w.dilation - 1) // w.stride + 1)
        for w, extent in zip(_windows((0, 0), sizes, strides, dilations, pads), (height, width))
    )
    patches = reshaped(x, (product(batch), channels, *(w.size for w in windows), *(w.count for w in windows)))
    image = overlap_add(transpose(patches, order=(0, 4, 5, 2, 3, 1)), windows=windows, space=(height, width))
    return reshaped(channels_first(image), call.shape)


@converts("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: AtenCall, x: Node, grid: Node, mode: int, padding: int, aligned: bool) -> Node:
    modes: Sequence[interpolation.Mode] = ("linear", "nearest", "cubic")
    paddings: Sequence[interpolation.Padding] = ("zeros", "border", "reflection")
    return interpolation.grid_sample(x, grid, modes[mode], paddings[padding], aligned)


def _factors(call: AtenCall, given: Sequence[Any]) -> list[float | None]:
    """The overload `vec` has a list of them or None, and the other has one argument for each axis."""
    listed = given[0] if given and isinstance(given[0], list) else given
    return [*listed, *[None] * _rank(call)][: _rank(call)]


@converts(
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3))
)
def nearest(call: AtenCall, x: Node, sizes: object, *factors: Any) -> Node:
    """PyTorch finds the pixels in float32, whose rounding decides those that lie on a border."""
    exact = "exact" in str(call.node.target)
    for axis, factor in reversed(list(enumerate(_factors(call, factors), 2))):
        extent, count = x.shape[axis], call.shape[axis]
        if count in (extent, 2 * extent) and (factor in (None, 1, 2) or not exact):
            x = resize(x, axis, Scaling(count, count, extent), Method())
            continue
        step = (
            div(scalar(extent, float32), scalar(count, float32))
            if not factor
            else scalar(1 / factor, float32)
        )
        places = floor(mul(add(iota(count=count, dtype=float32), scalar(exact / 2, float32)), step))
        x = gather(x, minimum(convert(places, int64), scalar(extent - 1, int64)), axis=axis)
    return x


@converts("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")
@converts("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")
def interpolate(call: AtenCall, x: Node, sizes: object, aligned: bool, *factors: Any) -> Node:
    name = str(call.node.target)
    smooths = "_aa" in name
    if not x.dtype.is_float or (smooths and aligned):
        raise UnsupportedError(
            "interpolating integers, or with both antialias and align_corners, is not supported"
        )
    method = Method(
        "cubic" if "cubic" in name else "linear",
        "align_corners" if aligned else "half_pixel",
        cubic=-0.5 if smooths else -0.75,
        antialias=smooths,
        exclude_outside=smooths,
    )
    x = widen(x)
    for axis, factor in reversed(list(enumerate(_factors(call, factors), 2))):
        extent, count = x.shape[axis], call.shape[axis]
        stretch: tuple[Size | Node, Size] = (scalar(factor, float64), 1) if factor else (count, extent)
        x = (
            x
            if count == extent and method.mode == "linear"
            else resize(x, axis, Scaling(count, *stretch), method)
        )
    return convert(x, call.dtype)
