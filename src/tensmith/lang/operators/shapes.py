"""Making tensors, and rearranging them."""

from itertools import pairwise
from typing import Any

from tensmith.base.errors import ModelError
from tensmith.ir.expr.size import Poly, at_most, ceil_div, maximum, product
from tensmith.ir.graph import control
from tensmith.ir.graph.node import Node, require
from tensmith.ir.graph.types import TensorType
from tensmith.lang.declarations import as_dtype
from tensmith.lang.operation import operator, tensor, tensors
from tensmith.lang.operators.arguments import (
    along,
    axes_of,
    axis_of,
    integer,
    known,
    several,
    shape_of,
    size_of,
)
from tensmith.lang.operators.indexing import sliced
from tensmith.ops import data_sizes, movement
from tensmith.ops import elementwise as ops
from tensmith.ops.creation import iota
from tensmith.ops.indexing import triangle
from tensmith.ops.movement import moved, replaced, reshaped
from tensmith.ops.precision import convert


def _filled(shape: Any, value: Any, dtype: Any) -> Node:
    fill = tensor(value, None if dtype is None else as_dtype(dtype))
    require(fill.rank == 0, "the value must be a scalar")
    return movement.expand(fill if dtype is None else convert(fill, as_dtype(dtype)), shape=shape_of(shape))


@operator
def full(shape: Any, value: Any, dtype: Any = None) -> Node:
    return _filled(shape, value, dtype)


@operator
def zeros(shape: Any, dtype: Any = "float32") -> Node:
    return _filled(shape, False, dtype)


@operator
def ones(shape: Any, dtype: Any = "float32") -> Node:
    return _filled(shape, True, dtype)


@operator
def zeros_like(x: Node) -> Node:
    return _filled(x.shape, False, x.dtype)


@operator
def ones_like(x: Node) -> Node:
    return _filled(x.shape, True, x.dtype)


@operator
def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Node:
    """The bounds may be numbers, sizes or scalar tensors."""
    start, stop = (0, start) if stop is None else (start, stop)
    if isinstance(start, int | Poly) and isinstance(stop, int | Poly) and isinstance(step, int):
        require(step != 0, "the step cannot be 0")
        count = maximum(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)
        first, stride = tensors(start, step)
        result = ops.add(ops.mul(iota(count=count, dtype=first.dtype), stride), first)
    elif any(isinstance(bound, Node) for bound in (start, stop, step)):
        result = data_sizes.arange(*tensors(start, stop, step))
    else:  # rounding Python's floats first could change the count
        result = data_sizes.arange(*(tensor(bound, as_dtype("float64")) for bound in (start, stop, step)))
        dtype = dtype or "float32"
    return result if dtype is None else convert(result, as_dtype(dtype))


@operator
def reshape(x: Node, shape: Any) -> Node:
    """One size may be -1, for whatever is left."""
    sizes = shape_of(shape)
    require(sizes.count(-1) <= 1, "only one size can be -1")
    if -1 in sizes:
        rest = product(size for size in sizes if size != -1)
        require(rest != 0, "a size of -1 is ambiguous beside one of 0")
        sizes = replaced(sizes, sizes.index(-1), x.size // rest)
    return reshaped(x, sizes)


@operator
def check_shape(x: Node, shape: Any) -> Node:
    """`x`, known from here on to have these sizes; None leaves one as it is. A run fails if it has not."""
    require(len(several(shape)) == x.rank, f"it needs {x.rank} sizes")
    sizes = tuple(own if size is None else size_of(size) for own, size in zip(x.shape, several(shape)))
    return control.match(x, TensorType(x.dtype, sizes), what="the tensor")


@operator
def transpose(x: Node, axes: Any = None) -> Node:
    return movement.transpose(x, order=axes_of(axes, x.rank)[:: -1 if axes is None else 1])


@operator
def moveaxis(x: Node, source: int, destination: int) -> Node:
    return moved(x, axis_of(source, x.rank), axis_of(destination, x.rank))


@operator
def swapaxes(x: Node, axis1: int, axis2: int) -> Node:
    a, b = axis_of(axis1, x.rank), axis_of(axis2, x.rank)
    return movement.transpose(x, order=tuple({a: b, b: a}.get(axis, axis) for axis in range(x.rank)))


def _expanded(x: Node, axis: Any) -> Node:
    rank, sizes = x.rank + len(several(axis)), iter(x.shape)
    new = axes_of(several(axis), rank)
    return reshaped(x, [1 if place in new else next(sizes) for place in range(rank)])


@operator
def expand_dims(x: Node, axis: Any) -> Node:
    return _expanded(x, axis)


@operator
def squeeze(x: Node, axis: Any) -> Node:
    """The axes must be named, since the rank cannot depend on a symbolic size."""
    gone = axes_of(several(axis), x.rank)
    require(not any(at_most(2, x.shape[place]) for place in gone), "only an axis of size 1 can be squeezed")
    return reshaped(x, [size for place, size in enumerate(x.shape) if place not in gone])


@operator
def broadcast_to(x: Node, shape: Any) -> Node:
    sizes = shape_of(shape)
    return control.match(movement.expand(x, shape=sizes), TensorType(x.dtype, sizes), what="the result")


def _parts(parts: Any) -> list[Node]:
    require(isinstance(parts, tuple) and len(parts) > 0, "it needs a list of one tensor or more")
    return tensors(*parts)


@operator
def concatenate(parts: Any, axis: int = 0) -> Node:
    nodes = _parts(parts)
    return movement.concat(*nodes, axis=axis_of(axis, nodes[0].rank))


@operator
def stack(parts: Any, axis: int = 0) -> Node:
    nodes = _parts(parts)
    place = axis_of(axis, nodes[0].rank + 1)
    require(len({node.rank for node in nodes}) == 1, "the ranks must be equal")
    slabs = [_expanded(node, place) for node in nodes]
    return movement.concat(*slabs, axis=place)


@operator
def split(x: Node, sections: Any, axis: int = 0) -> list[Node]:
    """Into this many equal parts, or at these positions, which count as a slice's bounds do."""
    place = axis_of(axis, x.rank)
    extent = x.shape[place]
    if isinstance(positions := known(sections), tuple):
        return [sliced(x, place, slice(*ends)) for ends in pairwise([None, *positions, None])]
    count = integer(sections, "the count of parts")
    require(count > 0, "there must be one part or more")
    width = extent // count
    x = reshaped(x, replaced(x.shape, place, width * count))  # fails unless it divides
    return [movement.slice_(x, axis=place, start=width * part, count=width) for part in range(count)]


@operator
def flip(x: Node, axis: Any = None) -> Node:
    return movement.flip(x, axes_of(axis, x.rank))


@operator
def tile(x: Node, repeats: Any) -> Node:
    counts = shape_of(repeats)
    x = reshaped(x, (1,) * (len(counts) - x.rank) + x.shape)
    return movement.tile(x, (1,) * (x.rank - len(counts)) + counts)


@operator
def repeat(x: Node, repeats: Any, axis: int | None = None) -> Node:
    """Each element `repeats` times over."""
    (x, place), count = along(x, axis), size_of(repeats)
    column = _expanded(x, place + 1)
    copies = movement.expand(column, shape=replaced(column.shape, place + 1, count))
    return reshaped(copies, replaced(x.shape, place, x.shape[place] * count))


@operator
def pad(x: Node, widths: Any, mode: str = "constant", value: Any = False) -> Node:
    """`widths` is one amount, one pair of them, or a pair for each axis."""
    pairs = widths if isinstance(widths, tuple) else (widths, widths)
    pairs = pairs if all(isinstance(pair, tuple) for pair in pairs) else (pairs,) * x.rank
    require(len(pairs) == x.rank and all(len(pair) == 2 for pair in pairs), "it needs a pair for each axis")
    before, after = (tuple(size_of(pair[side]) for pair in pairs) for side in (0, 1))
    require(not any(at_most(amount, -1) for amount in before + after), "an amount cannot be negative")
    if mode == "constant":
        return movement.pad(x, tensor(value, x.dtype), before=before, after=after)
    if mode not in ("edge", "reflect", "wrap"):
        raise ModelError(f"the mode must be 'constant', 'edge', 'reflect' or 'wrap', but is {mode!r}")
    for axis, amounts in enumerate(zip(before, after)):
        if amounts != (0, 0):
            x = movement.extend(x, axis=axis, before=amounts[0], after=amounts[1], mode=mode)
    return x


def _triangle(x: Node, k: Any, upper: bool) -> Node:
    require(x.rank >= 2, "it needs two axes or more")
    return triangle(x, tensor(size_of(k)), upper)


@operator
def tril(x: Node, k: Any = 0) -> Node:
    return _triangle(x, k, upper=False)


@operator
def triu(x: Node, k: Any = 0) -> Node:
    return _triangle(x, k, upper=True)
