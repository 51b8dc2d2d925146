"""Binary search in sorted rows. A step is a formula, so every value is sought at once."""

from collections.abc import Sequence

from tensmith.base.dtypes import int64
from tensmith.ir.expr.formula import Formula, Tensor, compute, lookup, when
from tensmith.ir.expr.scalar import Expr, select
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, op, require, require_at_most
from tensmith.ops import flow
from tensmith.ops.bits import shift
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import less
from tensmith.ops.movement import expand

_HALF = 32  # a stretch is one int64, with its start in the upper half and its end in the lower


@op
def halve(rows: Tensor, values: Tensor, stretches: Tensor, *, after_equals: bool) -> Formula:
    """The half of each stretch in which its value belongs. NaN belongs at the end."""
    require(rows.dtype is values.dtype, "the operands' types differ")
    require_at_most(
        rows.shape[-1], 2 ** (_HALF - 1) - 1, "{} elements are too many to search", rows.shape[-1]
    )

    def element(*i: Size) -> Expr:
        start, end = stretches[i] >> _HALF, stretches[i] & (1 << _HALF) - 1
        middle = start + end >> 1
        edge = rows[*i[: rows.rank - 1], lookup(middle, rows.shape[-1])]
        is_before = values[i] < edge if after_equals else values[i] <= edge
        halved = select(is_before, start << _HALF | middle, middle + 1 << _HALF | end)
        return when(start < end, halved, stretches[i])

    return compute(int64, values.shape, element)


def search_sorted(rows: Node, values: Node, after_equals: bool) -> Node:
    """Where each value would be inserted. `rows` is one vector, or has a row for each row of `values`."""
    count = rows.shape[-1]
    stretches = expand(scalar(count, int64), shape=values.shape)

    def proceeds(done: Size, state: Sequence[Node]) -> Node:
        return less(scalar(0, int64), shift(scalar(count, int64), scalar(done, int64), left=False))

    def step(done: Size, state: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        return [halve(rows, values, state[0], after_equals=after_equals)], []

    if isinstance(count, int):
        for done in range(count.bit_length()):
            (stretches,), _ = step(done, [stretches])
    else:
        (stretches,), _ = flow.loop(proceeds, step, [stretches])
    return shift(stretches, scalar(_HALF, int64), left=False)
