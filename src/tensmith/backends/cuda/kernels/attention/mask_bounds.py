"""The range of keys that a block has to visit, and that each of its rows sees."""

from collections.abc import Callable, Sequence

from tensmith.backends.cuda.gpus import WARP
from tensmith.backends.cuda.kernels.attention.operands import Operand
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.team import Team, across_warp
from tensmith.base.dtypes import float32
from tensmith.compiler.kernels.heads import Heads
from tensmith.ir.expr.formula import Combiner, combine
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.math.floats import from_bits, to_bits
from tensmith.ir.expr.scalar import Const, Expr, larger, select, smaller
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import SCALAR, across_lanes
from tensmith.ops.broadcasting import broadcast_index
from tensmith.ops.masks import finite_mask_bounds, mask_bounds

_WORTH_SKIPPING = 4  # a finite mask must hide one key in so many, to pay for bounding the scores


class MaskBounds:
    """Reads the bounds that `compiler/passes/mask_bounds.py` left on the logits.

    The block visits the keys from `first` up to `end`. `index_of` places each of its `rows` in the scores.
    """

    def __init__(
        self, kernel: GpuBuilder, heads: Heads, logits: Node, rows: int, index_of: Callable[[Size], Index]
    ) -> None:
        self._kernel, self._keys, self._rows, self._index_of = kernel, heads.keys, rows, index_of
        self._infinite = logits if logits.op is mask_bounds else None
        self.logits = logits.inputs[0] if self._infinite else logits  # right for keys in bounds
        self.first: Size = 0
        self.end = heads.keys
        if self._infinite:
            self._set(*self._over_rows(self._infinite, ("min", "max")))

    def narrow(self, q: Operand, k: Operand, group: Size, rows: tuple[Size, Size], wanted: Expr) -> None:
        """Also skip what a mask of large numbers hides, if no score of these `rows` can outweigh it."""
        if self.logits.op is not finite_mask_bounds or (isinstance(wanted, Const) and not wanted.value):
            return
        b, count = self._kernel.b, self.end - self.first
        low, high, limit = self._over_rows(self.logits, ("min", "max", "min"))
        low, high = b.let(larger(low, self.first)), b.let(smaller(high, self.end))
        skips = b.cell(wanted & ((count - (high - low)) * _WORTH_SKIPPING > count), "skips")
        with b.if_(skips.value):
            bound = self._largest(q, group, *rows) * self._largest(k, group, self.first, self.end)
            skips.value = bound * q.shape[2] < limit
        self._set(select(skips.value, low, self.first), select(skips.value, high, self.end))

    def of_row(self, index: Index) -> tuple[Size, Size]:
        if self._infinite is None:
            return self.first, self.end
        b, (first, end) = self._kernel.b, self._read(self._infinite, index)
        return b.index(larger(first, self.first), "first"), b.index(smaller(end, self.end), "end")

    def _set(self, first: Expr, end: Expr) -> None:
        b, first = self._kernel.b, smaller(first, self._keys)
        self.first, self.end = b.index(first, "first"), b.index(larger(end, first), "end")

    def _read(self, node: Node, index: Index) -> list[Expr]:
        """A row that sees nothing gets bounds that widen no other row's."""
        first, end, *limit = (
            self._kernel.read(operand, broadcast_index((*index, 0), node.shape, operand.shape), SCALAR)
            for operand in node.inputs[1:]
        )
        first, end = larger(first, 0), smaller(end, self._keys)
        return [select(first < end, first, self._keys), select(first < end, end, 0), *limit]

    def _over_rows(self, node: Node, combiners: Sequence[Combiner]) -> list[Expr]:
        """Each warp works them out for itself, which needs no barrier."""
        lanes = min(self._rows, WARP)
        lane = self._kernel.thread % lanes
        totals, *others = (
            self._read(node, self._index_of(top + lane)) for top in range(0, self._rows, lanes)
        )
        for values in others:
            totals = list(map(combine, combiners, totals, values))
        return [across_warp(self._kernel.b, how, total, lanes) for how, total in zip(combiners, totals)]

    def _largest(self, operand: Operand, group: Size, first: Size, end: Size) -> Expr:
        """The largest size in these rows. Sizes are in the order of their bits, with NaN last."""
        b, team = self._kernel.b, Team(self._kernel, self._kernel.threads)
        largest, vectors = b.cell(to_bits(Const(0, float32)), "largest"), operand.shape[2] // operand.width
        with team.share((end - first) * vectors) as item:
            row = b.index(first + item // vectors, "row", operand.shape[1])
            sizes = to_bits(abs(operand.read(group, row, item % vectors * operand.width)))
            largest.value = larger(largest.value, across_lanes("max", sizes))
        return from_bits(team.combine("max", largest.value))
