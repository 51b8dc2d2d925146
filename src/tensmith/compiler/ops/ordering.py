"""Routines that walk along the last axis in order: sorting, and running totals."""

from tensmith.base.dtypes import int64
from tensmith.compiler.ops.routine import Loops, routine
from tensmith.ir.expr.formula import Combiner, Tensor, combine, identity
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Expr, cast, equal, expr, not_equal, select, smaller
from tensmith.ir.expr.size import product
from tensmith.ir.graph.node import Node, require
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.lanes import SCALAR


def _positions_type(x: Tensor, *, descending: bool) -> TensorType:
    require(x.rank > 0, "a scalar has no axis to sort")
    return TensorType(int64, x.shape)


def _precedes(a: Expr, b: Expr) -> Expr:
    """NaN counts as the largest value."""
    return (a < b) | (equal(a, a) & not_equal(b, b)) if a.dtype.is_float else a < b


@routine(_positions_type)
def argsort(kernel: Loops, node: Node) -> None:
    """A stable merge sort. Runs of doubling width pass between the two halves of the scratch."""
    b, (x,) = kernel.b, node.inputs
    *outer, count = x.shape
    key_type = int64 if x.dtype.kind == "bool" else x.dtype.arithmetic
    keys, order = kernel.scratch(key_type, count), kernel.scratch(int64, 2 * count)
    with kernel.task_loop(product(outer)) as row:
        with b.loop(count) as i:
            keys[i] = cast(kernel.read(x, (*unflatten(row, outer), i), SCALAR), key_type)
            order[i] = i
        width, source, left, right, end = (b.cell(expr(first)) for first in (1, 0, 0, 0, 0))
        middle = b.cell(expr(0))
        with b.forever():
            with b.if_(width.value >= count):
                b.break_()
            old, new = order.shifted(source.value), order.shifted(count - source.value)
            end.value = 0
            with b.loop(count) as i:
                with b.if_(equal(end.value, i)):
                    left.value = i
                    right.value = middle.value = smaller(width.value + i, count)
                    end.value = smaller(middle.value + width.value, count)
                first, second = (old[smaller(side.value, count - 1)] for side in (left, right))
                pair = (keys[first], keys[second])
                overtakes = _precedes(*(pair if node.attributes["descending"] else pair[::-1]))
                takes_right = b.let((left.value >= middle.value) | ((right.value < end.value) & overtakes))
                new[i] = select(takes_right, second, first)
                left.value += cast(~takes_right, int64)
                right.value += cast(takes_right, int64)
            width.value, source.value = width.value * 2, count - source.value
        with b.loop(count) as i:
            kernel.output[row * count + i] = order[source.value + i]


def _scan_type(x: Tensor, *, combiner: Combiner) -> TensorType:
    require(x.rank > 0, "a scalar has no axis to run along")
    require(x.dtype.kind != "bool", "bool is not a valid type for it")
    return TensorType(x.dtype, x.shape)


@routine(_scan_type)
def scan(kernel: Loops, node: Node) -> None:
    """Each element combines itself with all those before it."""
    b, (x,), combiner = kernel.b, node.inputs, node.attributes["combiner"]
    *outer, count = x.shape
    with kernel.task_loop(product(outer)) as row:
        total = b.cell(identity(combiner, x.dtype.arithmetic))
        with b.loop(count) as i:
            term = cast(kernel.read(x, (*unflatten(row, outer), i), SCALAR), x.dtype.arithmetic)
            total.value = combine(combiner, total.value, term)
            kernel.output[row * count + i] = cast(total.value, x.dtype)
