"""Views and copies. Tensors have no layout here, so the two are alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from tensmith.base.dtypes import int64
from tensmith.frontend.aten.call import AtenCall, axes_of, axis_of, converts, tensor
from tensmith.ir.expr.size import Size, at_most, maximum, product
from tensmith.ir.graph.node import Node
from tensmith.ops import movement as ops
from tensmith.ops.creation import iota, scalar
from tensmith.ops.einsum import diagonal
from tensmith.ops.elementwise import add, equal, mul, where
from tensmith.ops.fourier import frames
from tensmith.ops.overwriting import overwrite
from tensmith.ops.precision import convert

_ENDLESS = 2**62


@converts("alias", "clone", "detach", "lift_fresh", "lift_fresh_copy")
def same(call: AtenCall, x: Node) -> Node:
    return x


@converts("view.default", "view_copy.default", "_unsafe_view", "squeeze", "unsqueeze")
def view(call: AtenCall, x: Node, how: object = None) -> Node:
    return ops.reshaped(x, call.shape)


@converts("permute", "permute_copy")
def permute(call: AtenCall, x: Node, dims: Sequence[int]) -> Node:
    return ops.transpose(x, order=tuple(axis_of(dim, x) for dim in dims))


@converts("expand")
def expand(call: AtenCall, x: Node, sizes: object, implicit: bool = False) -> Node:
    return x if x.shape == call.shape else ops.expand(x, shape=call.shape)


@converts("repeat")
def repeat(call: AtenCall, x: Node, repeats: Sequence[Size]) -> Node:
    return ops.tile(ops.reshaped(x, (*(1,) * (len(repeats) - x.rank), *x.shape)), tuple(repeats))


@converts("flip")
def flip(call: AtenCall, x: Node, dims: Sequence[int]) -> Node:
    return ops.flip(x, axes_of(dims, x) if dims else ())


@converts("cat")
def cat(call: AtenCall, tensors: Sequence[Node], dim: int = 0) -> Node:
    """An empty vector may stand among tensors of any rank."""
    parts = [convert(x, call.dtype) for x in tensors if x.rank == call.example.ndim]
    return parts[0] if len(parts) == 1 else ops.concat(*parts, axis=axis_of(dim, parts[0]))


def _slice_start(start: Size | None, extent: Size) -> Size:
    """It needs no upper limit, since a slice that starts beyond the end takes nothing."""
    return 0 if start is None or at_most(start, -_ENDLESS) else maximum(ops.from_start(start, extent), 0)


@converts("slice")
def slice_(call: AtenCall, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Node:
    axis = axis_of(dim, x)
    first, count = _slice_start(start, x.shape[axis]), call.shape[axis]
    if step == 1 or count == 0:
        return ops.sliced(x, axis, 0 if count == 0 else first, count)
    return ops.slice_(x, axis=axis, start=first, count=count, step=step)


@converts("narrow_copy")
def narrow(call: AtenCall, x: Node, dim: int, start: Size, count: Size) -> Node:
    return slice_(call, x, dim, start)


@converts("unbind_copy")
def unbind(call: AtenCall, x: Node, dim: int = 0) -> list[Node]:
    return [select(call, x, dim, index) for index in range(len(call.node.meta["val"]))]


@converts("select")
def select(call: AtenCall, x: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x)
    row = ops.sliced(x, axis, ops.from_start(index, x.shape[axis]), 1)
    return ops.reshaped(row, (*x.shape[:axis], *x.shape[axis + 1 :]))


@converts("split_with_sizes")
def split(call: AtenCall, x: Node, sizes: Sequence[Size], dim: int = 0) -> list[Node]:
    return [ops.sliced(x, axis_of(dim, x), sum(sizes[:place]), size) for place, size in enumerate(sizes)]


@converts("slice_scatter")
def slice_scatter(
    call: AtenCall, x: Node, update: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Node:
    axis, update = axis_of(dim, x), convert(update, x.dtype)
    extent, count = x.shape[axis], update.shape[axis]
    if count in (0, extent):
        return x if count == 0 else update
    first = _slice_start(start, extent)
    if step == 1:
        return overwrite(x, update, axis=axis, start=first)

    def spread(part: Node) -> Node:
        part = ops.repeat(part, axis=axis, times=step)
        return ops.pad_axis(part, scalar(0, part.dtype), axis, first, extent - first - count * step)

    sources = ops.reshaped(iota(count=count, dtype=int64), ops.replaced((1,) * x.rank, axis, count))
    # Counted from 1, so that the padding matches no position.
    places = spread(add(mul(sources, scalar(step, int64)), scalar(first + 1, int64)))
    positions = ops.along(add(iota(count=extent, dtype=int64), scalar(1, int64)), axis, x.rank)
    return where(equal(places, positions), spread(update), x)


@converts("select_scatter")
def select_scatter(call: AtenCall, x: Node, update: Node, dim: int, index: Size) -> Node:
    axis = axis_of(dim, x)
    return slice_scatter(call, x, ops.reshaped(update, ops.replaced(x.shape, axis, 1)), axis, index)


@converts("diagonal")
def diagonal_(call: AtenCall, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    axes, count = (axis_of(dim1, x), axis_of(dim2, x)), call.shape[-1]
    for axis, start in zip(axes, (max(-offset, 0), max(offset, 0))):
        x = ops.sliced(x, axis, 0 if count == 0 else start, count)
    others = [axis for axis in range(x.rank) if axis not in axes]
    return diagonal(x, sources=tuple(len(others) if a in axes else others.index(a) for a in range(x.rank)))


@converts("diagonal_scatter")
def diagonal_scatter(
    call: AtenCall, x: Node, update: Node, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Node:
    down, across, count = axis_of(dim1, x), axis_of(dim2, x), update.shape[-1]
    if count == 0:
        return x
    first, last = max(-offset, 0), x.rank - 2
    by_row = ops.pad_axis(
        convert(update, x.dtype), scalar(0, x.dtype), last, first, x.shape[down] - first - count
    )
    order = (*(axis for axis in range(x.rank) if axis not in (down, across)), down, across)
    by_row = ops.transpose(ops.reshaped(by_row, (*by_row.shape, 1)), order=ops.inverse(order))
    rows, columns = (
        ops.along(iota(count=x.shape[axis], dtype=int64), axis, x.rank) for axis in (down, across)
    )
    return where(equal(add(rows, scalar(offset, int64)), columns), by_row, x)


@converts("unfold")
def unfold(call: AtenCall, x: Node, dim: int, size: Size, step: Size) -> Node:
    if x.rank == 0:
        return ops.expand(x, shape=call.shape)
    axis = axis_of(dim, x)
    outer, inner = x.shape[:axis], x.shape[axis + 1 :]
    windows = frames(ops.reshaped(x, (product(outer), x.shape[axis], product(inner))), length=size, step=step)
    return ops.moved(ops.reshaped(windows, (*outer, call.shape[axis], size, *inner)), axis + 1, x.rank)


@converts("constant_pad_nd")
def constant_pad(call: AtenCall, x: Node, amounts: Sequence[Size], value: Any = 0) -> Node:
    """The amounts are pairs, from the last axis back."""
    before, after = ((*amounts[side::2], *(0,) * x.rank)[: x.rank][::-1] for side in (0, 1))
    return ops.pad(x, tensor(value, x.dtype), before=before, after=after)


@converts(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def extend(call: AtenCall, x: Node, amounts: Sequence[Size]) -> Node:
    mode: Literal["reflect", "edge"] = "reflect" if "reflection" in call.name else "edge"
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2]), 1):
        x = ops.extend(x, axis=x.rank - back, before=before, after=after, mode=mode)
    return x
