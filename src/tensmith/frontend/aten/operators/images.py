"""Convolution and its gradients, in one to three dimensions, and what other operators on images share."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tensmith.frontend.aten.call import AtenCall, converts
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import product
from tensmith.ir.graph.node import Node
from tensmith.ops.convolution import conv_transpose, overlap_add
from tensmith.ops.elementwise import add
from tensmith.ops.movement import channels_first, channels_last, reshaped, transpose
from tensmith.ops.precision import convert, rounds_once, widen
from tensmith.ops.products import conv
from tensmith.ops.reduction import total
from tensmith.ops.window_gradients import filter_gradient
from tensmith.ops.windows import Window

Sizes = Sequence[Any] | int


def each_axis(values: Sizes, rank: int) -> list[Any]:
    """One value may stand for every axis."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed


def windows_of(
    counts: Shape, sizes: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes
) -> tuple[Window, ...]:
    columns = (
        each_axis(values, len(counts)) for values in (sizes, counts, strides or sizes, dilations, pads)
    )
    return tuple(Window(*row) for row in zip(*columns))


def space_of(call: AtenCall, shape: Shape) -> Shape:
    """The last sizes. The operator's name says how many axes of space it has."""
    return shape[-int(re.findall(r"(\d)d", call.name)[0]) :]


def on_images(call: AtenCall, apply: Callable[..., Node], *images: Node) -> Node:
    """`apply` is given channels-last batches, even for lone images."""
    is_lone = images[0].rank == len(space_of(call, images[0].shape)) + 1
    batches = (channels_last(reshaped(x, (1, *x.shape)) if is_lone else x) for x in images)
    return reshaped(channels_first(apply(*batches)), call.shape)


def _convolve(x: Node, w: Node, windows: tuple[Window, ...], groups: int) -> Node:
    return conv(x, transpose(w, order=(*range(2, w.rank), 1, 0)), windows=windows, groups=groups)


@converts("convolution")
@rounds_once
def convolution(call: AtenCall, x: Node, w: Node, bias: Node | None, *settings: Any) -> Node:
    strides, pads, dilations, transposed, _, groups = settings
    space = call.shape[2:]
    windows = windows_of(x.shape[2:] if transposed else space, w.shape[2:], strides, dilations, pads)
    if transposed:
        result = conv_transpose(channels_last(x), w, windows, space, groups)
    else:
        result = _convolve(channels_last(x), w, windows, groups)
    return channels_first(result if bias is None else add(result, bias))


@converts("convolution_backward")
def convolution_backward(
    call: AtenCall, gradient: Node, x: Node, w: Node, *settings: Any
) -> list[Node | None]:
    """A transposed convolution's are the plain one's, with the input and the result in each other's place."""
    _, strides, pads, dilations, transposed, _, groups, wanted = settings
    windows = windows_of((x if transposed else gradient).shape[2:], w.shape[2:], strides, dilations, pads)
    dtype, gradient, x, w = w.dtype, channels_last(widen(gradient)), channels_last(widen(x)), widen(w)
    if transposed:
        of_x, of_w = _convolve(gradient, w, windows, groups), filter_gradient(gradient, x, windows, groups)
    else:
        of_x = conv_transpose(gradient, w, windows, x.shape[1:-1], groups)
        of_w = filter_gradient(x, gradient, windows, groups)
    of_bias = reshaped(total(gradient, tuple(range(x.rank - 1))), gradient.shape[-1:])
    results = (channels_first(of_x), channels_first(of_w), of_bias)
    return [convert(each, dtype) if is_wanted else None for each, is_wanted in zip(results, wanted)]


@converts("col2im")
def columns_to_image(call: AtenCall, x: Node, space: Sizes, sizes: Sizes, *settings: Sizes) -> Node:
    dilations, pads, strides = settings
    *batch, channels, height, width = call.shape
    windows = tuple(
        replace(w, count=(extent + 2 * w.before - (w.size - 1) * w.dilation - 1) // w.stride + 1)
        for w, extent in zip(windows_of((0, 0), sizes, strides, dilations, pads), (height, width))
    )
    patches = reshaped(x, (product(batch), channels, *(w.size for w in windows), *(w.count for w in windows)))
    image = overlap_add(transpose(patches, order=(0, 4, 5, 2, 3, 1)), windows=windows, space=(height, width))
    return reshaped(channels_first(image), call.shape)
