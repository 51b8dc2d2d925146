"""The running total of a reduction, which stays accurate however many terms a sum has.

One float32 total loses what it adds: two million terms of 0.7 come out 1% off. So a long sum is blocked.

    for i in range(n):                 for i in range(n):
        total += x[i]          ->          total += x[i]
                                           if (i + 1) % BLOCK_TERMS == 0:
                                               blocks, total = blocks + float64(total), 0
"""

from tensmith.base.dtypes import DType, float32, float64
from tensmith.ir.expr.formula import Combiner, combine
from tensmith.ir.expr.scalar import Const, Expr, cast, equal, expr, splat
from tensmith.ir.expr.size import Size, at_most
from tensmith.ir.loop.builder import Builder

MOST_PLAIN_TERMS = 1024  # which are at worst about 1e-5 off
BLOCK_TERMS = 256


def is_long_sum(combiner: str, dtype: DType, terms: Size) -> bool:
    """A symbolic size may be any size."""
    return combiner == "sum" and dtype is float32 and not at_most(terms, MOST_PLAIN_TERMS)


class Accumulator:
    """Each of `width` lanes starts at `start`, and takes up to `terms` terms."""

    def __init__(self, b: Builder, combiner: Combiner, start: Expr, width: int, terms: Size) -> None:
        self._b, self._combiner, self._start = b, combiner, splat(start, width)
        self._total = b.cell(self._start, "total")
        self._is_blocked = is_long_sum(combiner, start.dtype, terms)
        if self._is_blocked:
            self._blocks, self._count = b.cell(Const(0, float64, width), "blocks"), b.cell(expr(0), "count")

    def include(self, term: Expr) -> None:
        self._total.value = combine(self._combiner, self._total.value, term)
        if self._is_blocked:
            self._count.value += 1
            with self._b.if_(equal(self._count.value & BLOCK_TERMS - 1, 0)):
                self._blocks.value += cast(self._total.value, float64)
                self._total.value = self._start

    def result(self) -> Expr:
        if self._is_blocked:
            with self._b.if_(self._count.value >= BLOCK_TERMS):
                self._total.value = cast(self._blocks.value + cast(self._total.value, float64), float32)
        return self._total.value
