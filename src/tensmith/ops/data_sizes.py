"""Operators whose sizes depend on data. One kernel finds the size, which becomes a symbol for the next."""

from tensmith.base.dtypes import boolean, float64, int64, uint64
from tensmith.ir.expr.formula import Fail, Formula, Tensor, compute, sum_over, when
from tensmith.ir.expr.scalar import Expr, cast, expr, larger, less, not_equal, primitive, select, smaller
from tensmith.ir.expr.size import Size, maximum, product
from tensmith.ir.graph.control import size_from
from tensmith.ir.graph.known import known_elements
from tensmith.ir.graph.node import Node, op, require
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.lanes import SCALAR
from tensmith.ops.creation import iota, scalar, settle
from tensmith.ops.elementwise import add, div, elementwise, equal, logical_not, mul, sub
from tensmith.ops.indexing import gather
from tensmith.ops.movement import expand, reshaped, sliced
from tensmith.ops.ordering import order_of_rows, scan
from tensmith.ops.precision import convert
from tensmith.ops.reduction import total
from tensmith.ops.remainder import modulo
from tensmith.ops.routine import Loops, routine
from tensmith.ops.scatter import scatter_rows

_LONGEST_RANGE = 2.0**62


def as_size(value: Node) -> Size:
    """An integer scalar as a size, with no new symbol if it follows from the sizes that there are."""
    require(value.dtype.is_integer and value.rank == 0, f"a size must be an integer scalar, but is {value}")
    known = known_elements(value)
    return size_from(convert(value, int64)) if known is None else known[0]


def _compacted_type(mask: Tensor, *, count: Size) -> TensorType:
    require(mask.dtype is boolean and mask.rank == 1, "the mask must be a bool vector")
    return TensorType(int64, (count,))


@routine(_compacted_type)
def compact(kernel: Loops, node: Node) -> None:
    """The positions of a mask's true elements, of which there are `count`."""
    b, (mask,) = kernel.b, node.inputs
    with kernel.task_loop(1):
        found = b.cell(expr(0))
        with b.loop(mask.shape[0]) as i:  # a branch on the mask would often be mispredicted
            kernel.output[found.value] = i
            found.value += cast(kernel.read(mask, (i,), SCALAR), int64)
            with b.if_(found.value >= node.size):
                b.break_()


def flat_nonzero(x: Node) -> Node:
    """The row-major offsets of the elements that are not zero."""
    mask = reshaped(x if x.dtype is boolean else logical_not(equal(x, scalar(0, x.dtype))), (x.size,))
    return compact(mask, count=size_from(reshaped(total(convert(mask, int64), (0,)), ())))


def nonzero(x: Node) -> list[Node]:
    """For each axis, the positions along it of the elements that are not zero."""
    offsets, positions = flat_nonzero(x), []
    for axis, extent in enumerate(x.shape):
        stride = maximum(product(x.shape[axis + 1 :]), 1)
        whole = offsets if stride == 1 else div(offsets, scalar(stride, int64))
        positions.append(whole if axis == 0 else modulo(whole, scalar(maximum(extent, 1), int64)))
    return positions


@op
def starts_run(x: Tensor, *, nans_match: bool) -> Formula:
    """1 for each row of a matrix that differs from the one before it."""

    def element(i: Size) -> Expr:
        def differs(j: Size) -> Expr:
            this, previous = x[i, j], x[maximum(i - 1, 0), j]
            both_nan = not_equal(this, this) & not_equal(previous, previous) & nans_match
            return cast(not_equal(this, previous) & ~both_nan, int64)

        return less(i, 1) | (sum_over(x.shape[1:], differs) > 0)

    return compute(int64, x.shape[:1], element)


def distinct_rows(x: Node, sorts: bool = True, nans_match: bool = True) -> tuple[Node, Node, Node]:
    """The first position of each distinct row, in sorted order; each row's place in that; and counts.

    Unless it `sorts`, only neighbours are compared.
    """
    order, one = order_of_rows(x) if sorts else iota(count=x.shape[0], dtype=int64), scalar(1, int64)
    starts = starts_run(gather(x, order, axis=0), nans_match=nans_match)
    firsts, numbers = gather(order, flat_nonzero(starts), axis=0), sub(scan(starts, combiner="sum"), one)
    counts = scatter_rows(
        expand(scalar(0, int64), shape=firsts.shape), 1, numbers, expand(one, shape=order.shape), "sum"
    )
    return firsts, scatter_rows(numbers, 1, order, numbers, None), counts


def unique(x: Node) -> Node:
    """The distinct elements, in rising order."""
    return gather(reshaped(x, (x.size,)), distinct_rows(reshaped(x, (x.size, 1)))[0], axis=0)


def _steps(start: Expr, stop: Expr, step: Expr) -> Expr:
    moves = not_equal(step, 0)
    if start.dtype.is_float:
        steps = primitive("ceil", (cast(stop, float64) - cast(start, float64)) / cast(step, float64))
    else:  # unsigned, since the distance may not fit the operands' type
        wide = uint64
        rising = step > 0
        low, high = cast(select(rising, start, stop), wide), cast(select(rising, stop, start), wide)
        stride = larger(select(rising, cast(step, wide), -cast(step, wide)), 1)
        steps = select(select(rising, start < stop, stop < start), (high - low - 1) / stride + 1, 0)
    count = when(steps < _LONGEST_RANGE, cast(larger(steps, 0), int64), Fail(int64, "the range has no end"))
    return when(moves, count, Fail(int64, "the step of a range cannot be 0"))


range_length = elementwise("range_length", ("float", "int", "uint"), _steps, int64)


def arange(start: Node, stop: Node, step: Node) -> Node:
    """From `start` up to `stop`, which are scalars of one type, as is `step`."""
    require(start.rank == stop.rank == step.rank == 0, "the start, stop and step must be scalars")
    length = settle(range_length(start, stop, step))
    wide = float64 if start.dtype.is_float else start.dtype
    positions = iota(count=as_size(length), dtype=wide)
    return convert(add(mul(positions, convert(step, wide)), convert(start, wide)), start.dtype)


def _clamped(position: Expr, step: Expr, extent: Expr, lowest: int) -> Expr:
    position = select(position < 0, position + extent, position)
    backward = smaller(larger(position, lowest), extent - 1)
    return select(step < 0, backward, smaller(larger(position, 0), extent))


_slice_bound = elementwise("slice_bound", ("int",), _clamped)


def slice_by_data(x: Node, axis: int, first: Node, last: Node, step: Node) -> Node:
    """ONNX's slice along one axis, between int64 scalars that may count from the end, or lie beyond it."""
    extent = scalar(x.shape[axis], int64)
    start, stop = _slice_bound(first, step, extent, lowest=0), _slice_bound(last, step, extent, lowest=-1)
    if known_elements(step) != (1,):
        return gather(x, arange(start, stop, step), axis=axis)
    length = range_length(start, stop, step)
    return sliced(x, axis, 0 if known_elements(first) == (0,) else as_size(start), as_size(length))
