"""Operators that pick elements by index."""

from tensmith.base.dtypes import int64
from tensmith.frontend.onnx.call import OnnxCall, axes_of, axis_of, by_axis, element, length_of, single
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.expr.piecewise import shortened
from tensmith.ir.expr.size import Size, at_most, ceil_div, maximum, minimum
from tensmith.ir.graph.known import known_elements
from tensmith.ir.graph.node import Node, constant, require
from tensmith.ops import indexing as ops
from tensmith.ops.creation import iota, scalar
from tensmith.ops.data_sizes import slice_by_data
from tensmith.ops.elementwise import less, sub, where
from tensmith.ops.movement import along, expand, from_start, reshaped, slice_

_ENDLESS = 2**31 - 1  # exporters write this, or more, for "to the end"


@converts("Gather")
def gather(call: OnnxCall, x: Node, indices: Node) -> Node:
    axis = axis_of(call["axis"], x.rank)
    extent = x.shape[axis]
    if indices.size == 1 and (known := known_elements(indices)) is not None:
        position = _from_start(known[0], extent)
        if at_most(0, position) and at_most(position + 1, extent):  # a view, with nothing to check
            shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
            return reshaped(slice_(x, axis=axis, start=position, count=1), shape)
    return ops.gather(x, indices, axis=axis)


@converts("GatherElements")
def gather_elements(call: OnnxCall, x: Node, indices: Node) -> Node:
    return ops.gather_elements(x, indices, axis=axis_of(call["axis"], x.rank))


@converts("GatherND", refuses="indices whose last size is symbolic")
def gather_nd(call: OnnxCall, x: Node, indices: Node) -> Node:
    return ops.gather_nd(x, indices, batch_axes=call.get("batch_dims", 0))


@converts("ReverseSequence")
def reverse_sequence(call: OnnxCall, x: Node, lengths: Node) -> Node:
    time, batch = call.choice("time_axis", 0, 1), call.choice("batch_axis", 1, 0)
    require(time != batch and x.rank >= 2, f"{x} needs one axis for time and another for the batch")
    lengths = ops.checked(reshaped(lengths, (x.shape[batch],)), extent=x.shape[time] + 1, from_end=False)
    lengths, steps = (
        along(lengths, batch, x.rank),
        along(iota(count=x.shape[time], dtype=int64), time, x.rank),
    )
    sources = where(less(steps, lengths), sub(sub(lengths, scalar(1, int64)), steps), steps)
    return ops.gather_elements(x, expand(sources, shape=x.shape), axis=time)


@converts("Trilu")
def trilu(call: OnnxCall, x: Node, k: Node | None = None) -> Node:
    require(x.rank >= 2, f"it needs a matrix, but has {x}")
    return ops.triangle(x, scalar(0, int64) if k is None else single(k), bool(call["upper"]))


@converts("Slice", fixed=("starts", "ends", "axes", "steps"))
def slice_axes(
    call: OnnxCall,
    x: Node,
    starts: Node | None = None,
    ends: Node | None = None,
    axes: Node | None = None,
    steps: Node | None = None,
) -> Node:
    starts, ends = starts or constant(call["starts"], int64), ends or constant(call["ends"], int64)
    count = length_of(starts, "starts")
    steps, listed = steps or constant([1] * count, int64), call.integers(axes, "axes")
    if axes and listed is None:
        defaults = (starts, 0), (ends, int64.limits[1]), (steps, 1)
        starts, ends, steps = (by_axis(values, axes, x.rank, int(default)) for values, default in defaults)
        count = x.rank
    chosen = axes_of(listed or range(count), x.rank)
    firsts, lasts, strides = (call.known(each, "bounds") for each in (starts, ends, steps))
    require(
        len(firsts) == len(lasts) == len(chosen) == len(strides),
        "its starts, ends, axes and steps differ in length",
    )
    require(0 not in strides, "a step is 0")
    for place, (axis, first, last, step) in enumerate(zip(chosen, firsts, lasts, strides)):
        if first is None or last is None or not isinstance(step, int):
            x = slice_by_data(x, axis, *(element(each, place) for each in (starts, ends, steps)))
            continue
        start, span = (_forward if step > 0 else _backward)(first, last, x.shape[axis])
        if _is_endless(abs(step), x.shape[axis]):
            span, step = minimum(span, 1), 1
        start, taken = shortened(start), shortened(ceil_div(span, abs(step)))
        if (start, taken, step) != (0, x.shape[axis], 1):
            x = slice_(x, axis=axis, start=0 if taken == 0 else start, count=taken, step=step)
    return x


def _is_endless(bound: Size, extent: Size) -> bool:
    return isinstance(bound, int) and abs(bound) >= _ENDLESS and not at_most(_ENDLESS, extent)


def _from_start(position: Size, extent: Size) -> Size:
    if _is_endless(position, extent):
        return extent if at_most(0, position) else -1
    return from_start(position, extent)


def _forward(first: Size, last: Size, extent: Size) -> tuple[Size, Size]:
    """The first position that a slice takes, and the length of the stretch that it covers."""
    start, end = maximum(_from_start(first, extent), 0), minimum(_from_start(last, extent), extent)
    if end == extent and at_most(first, -1) and not _is_endless(first, extent):
        return start, minimum(-first, extent)  # the same, in a form that broadcasting recognises
    return start, maximum(end - start, 0)


def _backward(first: Size, last: Size, extent: Size) -> tuple[Size, Size]:
    start = minimum(maximum(_from_start(first, extent), 0), extent - 1)
    if first == -1:
        start = extent - 1  # the same, but simpler than the algebra finds
    return start, maximum(start - maximum(_from_start(last, extent), -1), 0)
