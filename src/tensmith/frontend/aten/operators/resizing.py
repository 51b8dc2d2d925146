"""Interpolation and its gradients, in one to three dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tensmith.base.dtypes import float32, float64, int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, converts
from tensmith.frontend.aten.operators.images import space_of
from tensmith.ir.expr.size import Size, ceil_div, maximum
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops import interpolation
from tensmith.ops.creation import iota, scalar, settle
from tensmith.ops.indexing import gather
from tensmith.ops.movement import extend, moved, reshaped
from tensmith.ops.precision import convert, rounds_once
from tensmith.ops.products import matmul
from tensmith.ops.resize import Method, Scaling, real, resize

AxisMap = Callable[[Node, int, int], Node]  # of a tensor, one of its axes, and that one's place in space

_NEAREST = [
    f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)
]
_SMOOTH = [
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
]


@converts("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: AtenCall, x: Node, grid: Node, mode: int, padding: int, aligned: bool) -> Node:
    modes: Sequence[interpolation.Mode] = ("linear", "nearest", "cubic")
    paddings: Sequence[interpolation.Padding] = ("zeros", "border", "reflection")
    return interpolation.grid_sample(x, grid, modes[mode], paddings[padding], aligned)


def _factor(given: Sequence[Any], place: int) -> float | None:
    """The overload `vec` has a list of them or None, and the other has one argument for each axis."""
    listed = given[0] if given and isinstance(given[0], list) else given
    return listed[place] if place < len(listed) else None


def _nearest(call: AtenCall, counts: Sequence[Size], factors: Sequence[Any]) -> AxisMap:
    """PyTorch finds the pixels in float32, whose rounding decides those that lie on a border."""
    exact = "exact" in call.name

    def apply(x: Node, axis: int, place: int) -> Node:
        extent, count, factor = x.shape[axis], counts[place], _factor(factors, place)
        if count in (extent, 2 * extent) and (factor in (None, 1, 2) or not exact):
            return resize(x, axis, Scaling(count, count, extent), Method())
        ratio = ops.div(scalar(extent, float32), scalar(count, float32))
        step = scalar(1 / factor, float32) if factor else ratio
        places = ops.floor(
            ops.mul(ops.add(iota(count=count, dtype=float32), scalar(exact / 2, float32)), step)
        )
        return gather(x, ops.minimum(convert(places, int64), scalar(extent - 1, int64)), axis=axis)

    return apply


def _smooth(call: AtenCall, counts: Sequence[Size], aligned: bool, factors: Sequence[Any]) -> AxisMap:
    if not call.dtype.is_float:
        raise UnsupportedError("interpolating between integers is not supported")
    mode: interpolation.Mode = "cubic" if "cubic" in call.name else "linear"
    antialias = "_aa" in call.name
    method = Method(
        mode,
        "align_corners" if aligned else "half_pixel",
        cubic=-0.5 if antialias else -0.75,
        antialias=antialias,
        exclude_outside=antialias,
    )

    def apply(x: Node, axis: int, place: int) -> Node:
        extent, count, factor = x.shape[axis], counts[place], _factor(factors, place)
        if count == extent and (mode == "linear" or antialias):
            return x
        if antialias and aligned:
            return _antialias_aligned(x, axis, count, -0.5 if mode == "cubic" else None)
        stretch: tuple[Size | Node, Size] = (scalar(factor, float64), 1) if factor else (count, extent)
        return resize(x, axis, Scaling(count, *stretch), method)

    return apply


def _antialias_aligned(x: Node, axis: int, count: Size, cubic: float | None) -> Node:
    """Here PyTorch takes the pitch of aligned corners, but still measures from the pixels' edges."""
    extent, half, gaps = x.shape[axis], scalar(0.5, float64), maximum(count - 1, 1)
    pitch = settle(ops.div(real((extent - 1) * (count - gaps)), real(gaps)))  # 0 for a lone pixel
    position = ops.sub(ops.mul(ops.add(iota(count=count, dtype=float64), half), pitch), half)
    reach = maximum(ceil_div(extent, gaps), 1) * (1 if cubic is None else 2)
    taps = interpolation.taps_around(position, cubic, reach, ops.div(real(1), ops.maximum(pitch, real(1))))
    return interpolation.resample(x, axis, interpolation.normalized(taps, extent))


def _along_space(x: Node, apply: AxisMap) -> Node:
    for axis in reversed(range(2, x.rank)):
        x = apply(x, axis, axis - 2)
    return x


@converts(*_NEAREST)
def nearest(call: AtenCall, x: Node, sizes: object, *factors: Any) -> Node:
    return _along_space(x, _nearest(call, call.shape[2:], factors))


@converts(*_SMOOTH)
@rounds_once
def interpolate(call: AtenCall, x: Node, sizes: object, aligned: bool, *factors: Any) -> Node:
    return _along_space(x, _smooth(call, call.shape[2:], aligned, factors))


def transposed_map(call: AtenCall, gradient: Node, forward: AxisMap) -> Node:
    """The gradient of a linear map along each axis of space, whose matrix is its image of the identity."""
    space = space_of(call, call.shape)
    for place, extent in enumerate(space):
        axis, positions = gradient.rank - len(space) + place, iota(count=extent, dtype=int64)
        identity = convert(ops.equal(reshaped(positions, (extent, 1)), positions), gradient.dtype)
        rows = matmul(moved(gradient, axis, gradient.rank - 1), forward(identity, 0, place))
        gradient = moved(rows, gradient.rank - 1, axis)
    return gradient


@converts(*(f"{name}_backward" for name in _NEAREST))
@rounds_once
def nearest_backward(call: AtenCall, gradient: Node, counts: object, shape: object, *factors: Any) -> Node:
    return transposed_map(call, gradient, _nearest(call, gradient.shape[2:], factors))


@converts(*(f"{name}_backward" for name in _SMOOTH))
@rounds_once
def interpolate_backward(call: AtenCall, gradient: Node, *settings: Any) -> Node:
    _, _, aligned, *factors = settings
    return transposed_map(call, gradient, _smooth(call, gradient.shape[2:], aligned, factors))


@converts(*(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)))
@rounds_once
def replication_backward(call: AtenCall, gradient: Node, x: Node, amounts: Sequence[Size]) -> Node:
    def forward(image: Node, axis: int, place: int) -> Node:
        return extend(
            image, axis=axis, before=amounts[-2 - 2 * place], after=amounts[-1 - 2 * place], mode="edge"
        )

    return transposed_map(call, gradient, forward)
