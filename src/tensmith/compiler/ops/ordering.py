"""Routines that walk along an axis in order: sorting, selection, and running totals."""

from collections.abc import Callable
from typing import Literal

from tensmith.base.dtypes import boolean, float64, int64
from tensmith.compiler.ops.creation import scalar
from tensmith.compiler.ops.indexing import gather_elements
from tensmith.compiler.ops.movement import flip, moved, pad_axis, sliced
from tensmith.compiler.ops.routine import Loops, routine
from tensmith.compiler.ops.transcendental import log_add_exp
from tensmith.ir.expr.formula import Combiner, Tensor, combine, identity
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Expr, cast, equal, expr, not_equal, select, smaller
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node, require, require_at_most
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ir.schedule.lanes import SCALAR

_MOST_INSERTED = 128  # up to here, keeping a sorted list of the best is faster than sorting everything


def _precedes(a: Expr, b: Expr, descending: bool = False) -> Expr:
    """NaN counts as the largest value."""
    a, b = (b, a) if descending else (a, b)
    return (a < b) | (equal(a, a) & not_equal(b, b)) if a.dtype.is_float else a < b


def _key(kernel: Loops, x: Node, *index: Size) -> Expr:
    return cast(kernel.read(x, index, SCALAR), int64 if x.dtype.kind == "bool" else x.dtype.arithmetic)


def merge_sort(b: Builder, order: Array, count: Size, precedes: Callable[[Expr, Expr], Expr]) -> Array:
    """Sort the first `count` items of `order`, stably. It needs room for as many again."""
    width, source, left, middle, right, end = (b.cell(expr(first)) for first in (1, 0, 0, 0, 0, 0))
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
            overtakes = precedes(second, first)
            takes_right = b.let((left.value >= middle.value) | ((right.value < end.value) & overtakes))
            new[i] = select(takes_right, second, first)
            left.value += cast(~takes_right, int64)
            right.value += cast(takes_right, int64)
        width.value, source.value = width.value * 2, count - source.value
    return order.shifted(source.value)


def _write_order(kernel: Loops, count: Size, row: Size, precedes: Callable[[Expr, Expr], Expr]) -> None:
    order = kernel.scratch(int64, 2 * count)
    with kernel.b.loop(count) as i:
        order[i] = i
    ordered = merge_sort(kernel.b, order, count, precedes)
    with kernel.b.loop(count) as i:
        kernel.output[row * count + i] = ordered[i]


def _positions_type(x: Tensor, *, descending: bool, count: "Size | None" = None) -> TensorType:
    require(x.rank > 0, "a scalar has no axis to sort")
    count = x.shape[-1] if count is None else count
    require_at_most(count, x.shape[-1], "{} elements cannot be taken from {}", count, x.shape[-1])
    return TensorType(int64, (*x.shape[:-1], count))


@routine(_positions_type)
def argsort(kernel: Loops, node: Node) -> None:
    """Along the last axis. Equal elements keep their order."""
    (x,), (*outer, count) = node.inputs, node.shape
    with kernel.task_loop(product(outer)) as row:
        place = unflatten(row, outer)

        def precedes(first: Expr, second: Expr) -> Expr:
            keys = (_key(kernel, x, *place, kernel.b.index(at, "at", count)) for at in (first, second))
            return _precedes(next(keys), next(keys), node.attributes["descending"])

        _write_order(kernel, count, row, precedes)


@routine(lambda x: TensorType(int64, x.shape[:1]))
def argsort_rows(kernel: Loops, node: Node) -> None:
    """The rows of a matrix, in dictionary order."""
    b, (x,) = kernel.b, node.inputs

    def precedes(*pair: Expr) -> Expr:
        rows, result = [b.index(row, "row", x.shape[0]) for row in pair], b.cell(expr(False, boolean))
        with b.loop(x.shape[1], "column") as column:
            first, second = (_key(kernel, x, row, column) for row in rows)
            result.value = _precedes(first, second)
            with b.if_(result.value | _precedes(second, first)):
                b.break_()
        return result.value

    with kernel.task_loop(1):
        _write_order(kernel, x.shape[0], 0, precedes)


@routine(_positions_type)
def select_first(kernel: Loops, node: Node) -> None:
    """The first `count` positions that `argsort` would give. Most elements need one comparison."""
    b, (x,), (*outer, count) = kernel.b, node.inputs, node.shape
    with kernel.task_loop(product(outer)) as row:
        place, best, slot = unflatten(row, outer), kernel.output.shifted(row * count), b.cell(expr(0))
        with b.loop(x.shape[-1]) as i:
            key, slot.value = _key(kernel, x, *place, i), smaller(i, count)
            with b.forever():
                with b.if_(equal(slot.value, 0)):
                    b.break_()
                other = best[slot.value - 1]
                rival = _key(kernel, x, *place, b.index(other, "at", x.shape[-1]))
                with b.if_(~_precedes(key, rival, node.attributes["descending"])):
                    b.break_()
                with b.if_(slot.value < count):
                    best[slot.value] = other
                slot.value -= 1
            with b.if_(slot.value < count):
                best[slot.value] = i


def top(x: Node, count: Size, axis: int, largest: bool) -> tuple[Node, Node]:
    """The most extreme values along `axis` in order, and their positions. Of equals, the earlier wins."""
    last = x.rank - 1
    rows = moved(x, axis, last)
    if isinstance(count, int) and count <= _MOST_INSERTED:
        order = select_first(rows, descending=largest, count=count)
    else:
        order = sliced(argsort(rows, descending=largest), last, 0, count)
    positions = moved(order, last, axis)
    return gather_elements(x, positions, axis=axis), positions


Accumulation = Combiner | Literal["log_sum_exp"]


def _scan_type(x: Tensor, *, combiner: Accumulation) -> TensorType:
    require(x.rank > 0, "a scalar has no axis to run along")
    require(x.dtype.kind != "bool", "bool is not a valid type for it")
    return TensorType(x.dtype, x.shape)


@routine(_scan_type)
def scan(kernel: Loops, node: Node) -> None:
    """Along the last axis, each element combines itself with all those before it."""
    b, (x,), combiner = kernel.b, node.inputs, node.attributes["combiner"]
    *outer, count = x.shape
    logarithmic = combiner == "log_sum_exp"
    with kernel.task_loop(product(outer)) as row:
        total = b.cell(identity("max", float64) if logarithmic else identity(combiner, x.dtype.arithmetic))
        with b.loop(count) as i:
            old = total.value
            term = cast(_key(kernel, x, *unflatten(row, outer), i), old.dtype)
            total.value = log_add_exp(old, term) if logarithmic else combine(combiner, old, term)
            kernel.output[row * count + i] = cast(total.value, x.dtype)


def cumulative(
    x: Node, axis: int, combiner: Accumulation, exclusive: bool = False, reverse: bool = False
) -> Node:
    last = x.rank - 1
    rows = flip(moved(x, axis, last), [last] * reverse)
    if exclusive:
        rows = pad_axis(rows, scalar(combiner == "prod", x.dtype), last, 1, -1)
    return moved(flip(scan(rows, combiner=combiner), [last] * reverse), last, axis)
