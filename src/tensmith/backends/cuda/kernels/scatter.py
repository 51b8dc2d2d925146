"""`update_rows`, with the CPU's answers: the updates to one row are applied in their order.

There is a thread for each number of each update, and of those that meet, one does the work of all. It finds
the others by looking through all the rows if they are few, and otherwise beside it in their sorted order.
"""

from collections.abc import Callable

from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.sorting import partition_point
from tensmith.ir.expr.formula import combine
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Expr, Operand, equal, less, select
from tensmith.ir.expr.size import Size, at_most, maximum, minimum, product
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import SCALAR
from tensmith.runtime.cuda.abi import State

_MOST_SEARCHED = 128  # updates


def needs_order(node: Node) -> bool:
    return not _adds_atomically(node) and not at_most(node.inputs[1].shape[0], _MOST_SEARCHED)


def _adds_atomically(node: Node) -> bool:
    """Whether any order gives the same sums."""
    return node.attributes["combiner"] == "sum" and node.dtype.is_integer and node.dtype.itemsize >= 4


def scatter_kernel(kernel: GpuBuilder) -> None:
    b, node = kernel.b, kernel.group.root
    assert kernel.group.in_place
    (x, updates, rows, *order), combiner = node.inputs, node.attributes["combiner"]
    count, width = updates.shape

    def number_at(place: Operand) -> Size:
        at = b.index(place, "place", count)
        return b.index(kernel.read(order[0], (at,), SCALAR), "number", count) if order else at

    def row_at(place: Operand) -> Expr:
        return kernel.read(rows, (number_at(place),), SCALAR)

    # After a bad index the rows mean nothing, and the memory may be the caller's.
    with kernel.each_thread(updates.size) as position, b.if_(equal(kernel.state[State.CODE], 0)):
        place, column = unflatten(position, updates.shape)
        row = row_at(place := b.index(place, "place", count))
        target = b.index(row, "row", product(x.shape[: node.attributes["axes"]])) * width + column

        def update_at(place: Size) -> Expr:
            return kernel.read(updates, (number_at(place), column), SCALAR)

        def meets(other: Operand) -> Expr:
            return equal(row_at(other), row)

        if _adds_atomically(node):
            kernel.output.atomic("add", target, update_at(place), "monotonic")
        elif combiner is None:
            with b.if_(~_meets_any(kernel, place + 1, minimum(place + 2, count) if order else count, meets)):
                kernel.output[target] = update_at(place)
        else:
            with b.if_(~_meets_any(kernel, maximum(place - 1, 0) if order else 0, place, meets)):
                end = b.index(_end_of_run(kernel, place, count, meets), "end") if order else count
                total = b.cell(kernel.output[target], "total")
                with b.loop(end, "other", begin=place) as other, b.if_(less(0, 1) if order else meets(other)):
                    total.value = combine(combiner, total.value, update_at(other))
                kernel.output[target] = total.value


def _meets_any(kernel: GpuBuilder, first: Size, end: Size, meets: Callable[[Operand], Expr]) -> Expr:
    found = kernel.b.cell(less(0, 0), "found")
    with kernel.b.loop(end, "other", begin=first) as other:
        found.value |= meets(other)
    return found.value


def _end_of_run(kernel: GpuBuilder, place: Size, count: Size, meets: Callable[[Operand], Expr]) -> Expr:
    """Most runs have one update, and need no search."""
    b = kernel.b
    end = b.index(select(meets(minimum(place + 1, count - 1)), count, place + 1), "end")
    return partition_point(b, place + 1, end, meets)
