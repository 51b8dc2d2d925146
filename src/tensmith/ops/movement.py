"""Operators that rearrange elements without changing them. Axes are never negative here."""

from collections.abc import Iterable, Sequence
from typing import Literal

from tensmith.ir.expr.formula import Formula, Tensor, all_of, compute, when
from tensmith.ir.expr.index import Index, Shape, reindex
from tensmith.ir.expr.scalar import Expr, in_range, less
from tensmith.ir.expr.size import Operation, Size, at_most, factors, lift, maximum, minimum, product
from tensmith.ir.graph.node import Node, op, require, require_at_most, require_equal
from tensmith.ops.broadcasting import broadcast_index, broadcast_shapes


def replaced(items: Sequence[Size], axis: int, item: Size) -> Index:
    return (*items[:axis], item, *items[axis + 1 :])


def from_start(position: Size, extent: Size) -> Size:
    """A position that counts from the end when negative, as one that does not. It is not clamped."""
    return position + extent * minimum(maximum(-position, 0), 1)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(order.index(axis) for axis in range(len(order)))


@op
def reshape(x: Tensor, *, shape: Shape) -> Formula:
    require_equal(product(x.shape), product(shape), "the element counts before and after a reshape")
    # With equal counts, splitting `h` into `(h // 2, 2)` shows that `h` is even. The algebra must be told.
    quotients = (
        a for size in shape for a in factors(size) if isinstance(a, Operation) and a.operator == "//"
    )
    whole = {atom.left: lift(atom) * atom.right for atom in quotients}
    source = tuple(whole.get(extent, extent) for extent in x.shape)
    source = source if product(source) == product(shape) else x.shape
    return compute(x.dtype, shape, lambda *i: x[reindex(i, shape, source)])


@op
def stored(x: Tensor) -> Formula:
    """`x`, which fusion leaves in memory, and so in this order of its axes."""
    return compute(x.dtype, x.shape, lambda *i: x[i])


@op
def transpose(x: Tensor, *, order: tuple[int, ...]) -> Formula:
    """Axis `k` of the result is axis `order[k]` of `x`."""
    require(sorted(order) == list(range(x.rank)), f"{order} is not an order of its {x.rank} axes")
    return compute(x.dtype, [x.shape[axis] for axis in order], lambda *i: x[[i[k] for k in inverse(order)]])


@op
def expand(x: Tensor, *, shape: Shape) -> Formula:
    """Broadcast `x` and `shape` together."""
    result = broadcast_shapes(x.shape, shape)
    return compute(x.dtype, result, lambda *i: x[broadcast_index(i, result, x.shape)])


@op
def slice_(x: Tensor, *, axis: int, start: Size, count: Size, step: int = 1) -> Formula:
    """`count` elements from `start`, `step` apart. All of them must exist."""
    some = minimum(count, 1)
    ends = (start, start + (count - 1) * step)
    lowest, highest = ends if step > 0 else ends[::-1]
    for end in () if at_most(0, lowest) and at_most(highest + 1, x.shape[axis]) else ends:
        for low, high in ((0, some * end), (some * (end + 1), x.shape[axis])):
            require_at_most(low, high, "a slice reaches index {} of an axis of size {}", end, x.shape[axis])
    return compute(
        x.dtype, replaced(x.shape, axis, count), lambda *i: x[replaced(i, axis, start + i[axis] * step)]
    )


@op
def concat(*parts: Tensor, axis: int) -> Formula:
    first = parts[0]
    for part in parts[1:]:
        require(part.dtype is first.dtype and part.rank == first.rank, "the operands' types or ranks differ")
        for a, b in zip(replaced(first.shape, axis, 0), replaced(part.shape, axis, 0)):
            require_equal(a, b, "sizes off the joined axis")

    def pick(choices: Sequence[Tensor], index: Index) -> Expr:
        if len(choices) == 1:
            return choices[0][index]
        left, right = choices[: len(choices) // 2], choices[len(choices) // 2 :]
        length = sum(part.shape[axis] for part in left)
        later = replaced(index, axis, index[axis] - length)
        return when(less(index[axis], length), pick(left, index), pick(right, later))

    total = sum(part.shape[axis] for part in parts)
    return compute(first.dtype, replaced(first.shape, axis, total), lambda *i: pick(parts, i))


@op
def pad(x: Tensor, fill: Tensor, *, before: Shape, after: Shape) -> Formula:
    """Surround `x` with the scalar `fill`. A negative amount crops."""
    require(fill.dtype is x.dtype and fill.rank == 0, "the fill value must be a scalar of the same type")
    require(len(before) == len(after) == x.rank, "it needs two amounts for each axis")

    def element(*i: Size) -> Expr:
        source = [position - amount for position, amount in zip(i, before)]
        return when(all_of(map(in_range, source, x.shape)), x[source], fill[()])

    return compute(x.dtype, [sum(sizes) for sizes in zip(before, x.shape, after)], element)


@op
def extend(
    x: Tensor, *, axis: int, before: Size, after: Size, mode: Literal["edge", "reflect", "wrap"]
) -> Formula:
    """Pad one axis with its own elements."""
    extent = x.shape[axis]
    require_at_most(minimum(before + after, 1), extent, "an empty axis has no elements to pad with")

    def source(position: Size) -> Size:
        if mode == "edge" or extent == 0:
            return minimum(maximum(position, 0), extent - 1)
        if mode == "wrap":
            return position % extent
        if at_most(before + 1, extent) and at_most(after + 1, extent):  # it is mirrored only once
            return 2 * minimum(maximum(position, 0), extent - 1) - position
        period = extent + maximum(extent - 2, 0)  # a form in which the algebra sees that the middle stays put
        return minimum(position % period, period - position % period)

    shape = replaced(x.shape, axis, before + extent + after)
    return compute(x.dtype, shape, lambda *i: x[replaced(i, axis, source(i[axis] - before))])


@op
def repeat(x: Tensor, *, axis: int, times: int) -> Formula:
    """Each element `times` over, side by side along `axis`."""
    shape = replaced(x.shape, axis, x.shape[axis] * times)
    return compute(x.dtype, shape, lambda *i: x[replaced(i, axis, i[axis] // times)])


@op
def retype(x: Tensor, *, shape: Shape) -> Formula:
    """`x`, which must have this shape. Unlike a reshape, it holds each size to that."""
    require(x.rank == len(shape), f"it must have the shape {list(shape)}")
    for own, wanted in zip(x.shape, shape):
        require_equal(own, wanted, "an operand's size and what the other operands imply")
    return compute(x.dtype, shape, lambda *i: x[i])


def same_shape(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else retype(x, shape=shape)


def flip(x: Node, axes: Iterable[int]) -> Node:
    for axis in axes:
        x = slice_(x, axis=axis, start=x.shape[axis] - 1, count=x.shape[axis], step=-1)
    return x


def moved(x: Node, source: int, destination: int) -> Node:
    """With one axis moved to another place."""
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return x if source == destination else transpose(x, order=tuple(order))


def tile(x: Node, repeats: Shape) -> Node:
    require(len(repeats) == x.rank, f"{x} needs {x.rank} repeats, but has {len(repeats)}")
    for axis, count in enumerate(repeats):
        if count != 1:
            head, tail = x.shape[:axis], x.shape[axis:]
            copies = expand(reshape(x, shape=(*head, 1, *tail)), shape=(*head, count, *tail))
            x = reshape(copies, shape=replaced(x.shape, axis, count * tail[0]))
    return x


def reshaped(x: Node, shape: Sequence[Size]) -> Node:
    """Like `reshape`, but adds no node when nothing changes."""
    return x if x.shape == tuple(shape) else reshape(x, shape=tuple(shape))


def sliced(x: Node, axis: int, start: Size, count: Size) -> Node:
    """Like `slice_`, but adds no node when nothing changes."""
    return x if (start, count) == (0, x.shape[axis]) else slice_(x, axis=axis, start=start, count=count)


def row(x: Node, position: Size) -> Node:
    """`x[position]`."""
    return reshaped(sliced(x, 0, position, 1), x.shape[1:])


def pad_axis(x: Node, fill: Node, axis: int, before: Size, after: Size) -> Node:
    if (before, after) == (0, 0):
        return x
    none = (0,) * x.rank
    return pad(x, fill, before=replaced(none, axis, before), after=replaced(none, axis, after))


def along(vector: Node, axis: int, rank: int) -> Node:
    """`vector`, shaped to broadcast along `axis` of a tensor of this rank."""
    require(vector.rank == 1, f"{vector} must have one axis")
    return reshaped(vector, (*vector.shape, *(1,) * (rank - axis - 1)))


def channels_last(x: Node) -> Node:
    return transpose(x, order=(0, *range(2, x.rank), 1))


def channels_first(x: Node) -> Node:
    return transpose(x, order=(0, x.rank - 1, *range(1, x.rank - 1)))
