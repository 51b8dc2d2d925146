"""Operators that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from tensmith.base.dtypes import int64
from tensmith.frontend.onnx.call import Axes, OnnxCall, axes_of, axis_of, by_axis, length_of, single
from tensmith.frontend.onnx.rank_guards import Predicate, is_zero, rank_guards
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Size, ceil_div, maximum, product
from tensmith.ir.graph.control import size_from
from tensmith.ir.graph.node import Node, require
from tensmith.ops import movement as ops
from tensmith.ops.creation import scalar, size_vector
from tensmith.ops.elementwise import div, equal, where
from tensmith.ops.movement import replaced, reshaped, row
from tensmith.ops.reduction import reduce


@converts("Reshape", fixed=("shape",))
def reshape(call: OnnxCall, x: Node, shape: Node) -> Node:
    known = call.known(shape, "shape")
    if None in known:
        return reshaped(x, _shape_from_data(call, x, shape, known))
    wanted = call.sizes(shape, "shape")
    if not call.flag("allowzero"):
        require(0 not in wanted[x.rank :], f"its shape {list(wanted)} copies an axis that {x} lacks")
        wanted = tuple(x.shape[axis] if size == 0 else size for axis, size in enumerate(wanted))
    if -1 in wanted:
        axis = wanted.index(-1)
        others = replaced(wanted, axis, 1)
        require(
            not any(isinstance(size, int) and size <= 0 for size in others),
            f"the shape {list(wanted)} does not settle the size of axis {axis}",
        )
        wanted = replaced(wanted, axis, x.size // product(others))
    return reshaped(x, wanted)


def _shape_from_data(call: OnnxCall, x: Node, shape: Node, known: Sequence[Size | None]) -> Shape:
    """Kernels work out what a 0 or a -1 stands for. The sizes that are known stay so."""
    zero, one = scalar(0, int64), scalar(1, int64)
    copies, own = not call.flag("allowzero"), (*x.shape, *(-2,) * len(known))[: len(known)]
    if copies:
        shape = where(equal(shape, zero), size_vector(own), shape)
    left_open = equal(shape, scalar(-1, int64))
    others = reduce(where(left_open, one, shape), combiner="prod", axes=(0,))
    rest = div(scalar(x.size, int64), where(equal(others, zero), one, others))
    settled = where(left_open, rest, shape)
    known = [own[axis] if copies and size == 0 else size for axis, size in enumerate(known)]
    parts = (row(settled, axis) if size is None or size == -1 else size for axis, size in enumerate(known))
    return tuple(size_from(part) if isinstance(part, Node) else part for part in list(parts))


@converts("Flatten")
def flatten(call: OnnxCall, x: Node) -> Node:
    axis = x.rank if call["axis"] == x.rank else axis_of(call["axis"], x.rank)
    return reshaped(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze", fixed=("axes",), refuses="no `axes`, when the model leaves an output's rank open")
def squeeze(call: OnnxCall, x: Node, axes: Node | None = None) -> Node:
    return call.with_axes(axes, x.rank, partial(_squeezed, call.result_name, x))


def _squeezed(name: str, x: Node, chosen: Axes | None) -> Node:
    if chosen is None:
        ones = (
            Predicate(is_zero(size - 1), f"axis {axis} is squeezed to give {name!r}")
            for axis, size in enumerate(x.shape)
        )
        chosen = tuple(
            axis for axis, one in enumerate(ones) if rank_guards().decide(one, False, f"squeezed {x}")
        )
    x = reshaped(x, [1 if axis in chosen else size for axis, size in enumerate(x.shape)])
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@converts("Unsqueeze", fixed=("axes",))
def unsqueeze(call: OnnxCall, x: Node, axes: Node | None = None) -> Node:
    def widened(chosen: Axes | None) -> Node:
        shape = list(x.shape)
        for axis in chosen or ():
            shape.insert(axis, 1)
        return reshaped(x, shape)

    count = len(call["axes"]) if axes is None else length_of(axes, "axes")
    return call.with_axes(axes, x.rank + count, widened)


@converts("Transpose")
def transpose(call: OnnxCall, x: Node) -> Node:
    return ops.transpose(x, order=call.get("perm") or tuple(reversed(range(x.rank))))


@converts("Expand", fixed=("shape",))
def expand(call: OnnxCall, x: Node, shape: Node) -> Node:
    return ops.expand(x, shape=call.sizes(shape, "shape"))


@converts("Concat")
def concat(call: OnnxCall, *parts: Node) -> Node:
    axis = axis_of(call["axis"], parts[0].rank)
    return parts[0] if len(parts) == 1 else ops.concat(*parts, axis=axis)


@converts("Split", fixed=("split",))
def split(call: OnnxCall, x: Node, lengths: Node | None = None) -> list[Node]:
    axis, parts = axis_of(call["axis"], x.rank), len(call.outputs)
    extent = x.shape[axis]
    counts: Shape = call.get("split", ()) if lengths is None else call.sizes(lengths, "split")
    if not counts:
        require(call.get("num_outputs", parts) == parts, f"num_outputs differs from its {parts} outputs")
        each = ceil_div(extent, parts)
        counts = (*(each,) * (parts - 1), extent - each * (parts - 1) if call.version >= 18 else each)
    require(len(counts) == parts, f"it has {parts} outputs, but {len(counts)} lengths")
    starts: list[Size] = list(accumulate(counts, initial=0))
    if isinstance(starts[-1] - extent, int):
        require(starts[-1] == extent, f"the lengths {list(counts)} do not add up to {extent}")
    x = reshaped(x, replaced(x.shape, axis, starts[-1]))  # checks the sum at each call, if it must
    return [ops.slice_(x, axis=axis, start=start, count=count) for start, count in zip(starts, counts)]


@converts("Tile", fixed=("repeats",))
def tile(call: OnnxCall, x: Node, repeats: Node) -> Node:
    return ops.tile(x, call.sizes(repeats, "repeats"))


@converts("Pad", fixed=("pads", "axes"))
def pad(
    call: OnnxCall, x: Node, pads: Node | None = None, fill: Node | None = None, axes: Node | None = None
) -> Node:
    listed = call.integers(axes, "axes")
    if pads and axes and listed is None:
        sides = reshaped(pads, (2, axes.size))
        pads = ops.concat(*(by_axis(row(sides, side), axes, x.rank, 0) for side in (0, 1)), axis=0)
    amounts: Shape = call["pads"] if pads is None else call.offsets(pads, "pads")
    chosen = axes_of(range(x.rank) if listed is None else listed, x.rank)
    require(len(amounts) == 2 * len(chosen), f"it needs {2 * len(chosen)} pads, but has {len(amounts)}")
    ends = dict(zip(chosen, zip(amounts, amounts[len(chosen) :])))
    mode = call.choice("mode", "constant", "edge", "reflect", "wrap")
    if mode == "constant":
        if fill is None or fill.size == 0:
            fill = scalar(call.get("value", 0), x.dtype)
        before, after = (tuple(ends.get(axis, (0, 0))[side] for axis in range(x.rank)) for side in (0, 1))
        return ops.pad(x, single(fill), before=before, after=after)
    for axis, (first, last) in ends.items():
        # A negative amount crops, and the padding then comes from what is left.
        head, tail = maximum(-first, 0), maximum(-last, 0)
        if (head, tail) != (0, 0):
            x = ops.slice_(x, axis=axis, start=head, count=x.shape[axis] - head - tail)
        if (first + head, last + tail) != (0, 0):
            x = ops.extend(x, axis=axis, before=maximum(first, 0), after=maximum(last, 0), mode=mode)
    return x


def _block_size(call: OnnxCall, x: Node) -> int:
    size: int = call["blocksize"]
    require(x.rank == 4 and size > 0, f"{x} cannot be cut into blocks of {size}")
    return size


@converts("DepthToSpace")
def depth_to_space(call: OnnxCall, x: Node) -> Node:
    size = _block_size(call, x)
    batch, channels, height, width = x.shape
    depth = channels // size**2
    if call.choice("mode", "DCR", "CRD") == "DCR":
        x = ops.transpose(reshaped(x, (batch, size, size, depth, height, width)), order=(0, 3, 4, 1, 5, 2))
    else:
        x = ops.transpose(reshaped(x, (batch, depth, size, size, height, width)), order=(0, 1, 4, 2, 5, 3))
    return reshaped(x, (batch, depth, height * size, width * size))


@converts("SpaceToDepth")
def space_to_depth(call: OnnxCall, x: Node) -> Node:
    size = _block_size(call, x)
    batch, channels, height, width = x.shape
    blocks = reshaped(x, (batch, channels, height // size, size, width // size, size))
    order = (0, 3, 5, 1, 2, 4) if call.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshaped(
        ops.transpose(blocks, order=order), (batch, channels * size**2, height // size, width // size)
    )
