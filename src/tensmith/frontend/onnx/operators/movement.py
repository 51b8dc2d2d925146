"""Operators that rearrange elements."""

from itertools import accumulate

from tensmith.base.errors import UnsupportedError
from tensmith.compiler.ops import movement as ops
from tensmith.compiler.ops.movement import replaced, reshaped
from tensmith.frontend.onnx.call import Call, axes_of, axis_of
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Size, at_most, ceil_div, product
from tensmith.ir.graph.node import Node, require


@converts("Reshape", fixed=("shape",))
def reshape(call: Call, x: Node, shape: Node) -> Node:
    wanted = call.sizes(shape, "shape")
    if not call.get("allowzero"):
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


@converts("Flatten")
def flatten(call: Call, x: Node) -> Node:
    axis = x.rank if call["axis"] == x.rank else axis_of(call["axis"], x.rank)
    return reshaped(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converts("Squeeze", fixed=("axes",), refuses="no `axes`, when a symbolic size might be 1")
def squeeze(call: Call, x: Node, axes: Node | None = None) -> Node:
    chosen = call.integers(axes, "axes")
    if chosen is None:
        if not all(isinstance(size, int) or at_most(2, size) for size in x.shape):
            raise UnsupportedError(f"without axes, the rank of squeezed {x} is not known at compile time")
        chosen = tuple(axis for axis, size in enumerate(x.shape) if size == 1)
    chosen = axes_of(chosen, x.rank)
    x = reshaped(x, [1 if axis in chosen else size for axis, size in enumerate(x.shape)])
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in chosen])


@converts("Unsqueeze", fixed=("axes",))
def unsqueeze(call: Call, x: Node, axes: Node | None = None) -> Node:
    chosen = call.integers(axes, "axes") or ()
    shape = list(x.shape)
    for axis in sorted(axes_of(chosen, x.rank + len(chosen))):
        shape.insert(axis, 1)
    return reshaped(x, shape)


@converts("Transpose")
def transpose(call: Call, x: Node) -> Node:
    return ops.transpose(x, order=call.get("perm") or tuple(reversed(range(x.rank))))


@converts("Expand", fixed=("shape",))
def expand(call: Call, x: Node, shape: Node) -> Node:
    return ops.expand(x, shape=call.sizes(shape, "shape"))


@converts("Concat")
def concat(call: Call, *parts: Node) -> Node:
    axis = axis_of(call["axis"], parts[0].rank)
    return parts[0] if len(parts) == 1 else ops.concat(*parts, axis=axis)


@converts("Split", fixed=("split",))
def split(call: Call, x: Node, lengths: Node | None = None) -> list[Node]:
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
