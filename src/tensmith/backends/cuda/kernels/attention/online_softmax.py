"""Online softmax, which meets a row's logits a tile of keys at a time.

    new_m = max(m, max(logits))
    p = exp(logits - new_m)
    l = l * exp(m - new_m) + sum(p)
    o = o * exp(m - new_m) + p @ v

Warps and blocks that had different keys of a row merge their *states* `(o, m, l)` by the same rule.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from tensmith.backends.cuda.kernels.attention.products import Fragment, Products
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.instructions import shuffle_lanes
from tensmith.backends.cuda.kernels.team import across_warp
from tensmith.base.dtypes import float32
from tensmith.compiler.passes.softmax_form import Softmax
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import Const, Expr, equal, fma, not_equal, select
from tensmith.ir.expr.size import Size
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ir.schedule.lanes import SCALAR, Lanes

_LOWEST = Const(np.finfo(np.float32).min, float32)


class OnlineSoftmax:
    """The lanes of a row agree on its max at each step, but keep their own parts of its sum until the end."""

    def __init__(self, b: Builder, products: Products) -> None:
        self._b, self._products = b, products
        self._maxima = [b.cell(Const(-math.inf, float32), "row_max") for _ in products.rows]
        self._sums = [b.cell(Const(0, float32), "row_sum") for _ in products.rows]

    def include(self, logits: Fragment) -> tuple[Fragment, list[Expr]]:
        """Give the weights, and what each row's earlier sums shrink by."""
        b, weights, shrink = self._b, [], []
        for row, row_max, row_sum in zip(logits, self._maxima, self._sums):
            old, lanes = row_max.value, self._products.lanes
            new = reduce(partial(_larger, b), row, old)
            while (lanes := lanes // 2) > 0:
                new = _larger(b, new, shuffle_lanes(b, "bfly", new, lanes))
            row_max.value, shift = new, _finite(b, new)
            shrink.append(_exp(b, old - shift))
            weights.append([_exp(b, logit - shift) for logit in row])
            row_sum.value = fma(row_sum.value, shrink[-1], reduce(Expr.__add__, weights[-1]))
        return weights, shrink

    def store(self, state_of: Callable[[Size], Array], width: int, lane: Size) -> None:
        """Write this thread's part of its rows' states."""
        b, products = self._b, self._products
        for place, row in enumerate(products.rows):
            state, total = state_of(row), across_warp(b, "sum", self._sums[place].value, products.lanes)
            products.store_sums(place, state)
            with b.if_(equal(lane % products.lanes, 0)):
                state[width], state[width + 1] = self._maxima[place].value, total


@dataclass(frozen=True)
class Parts:
    """`count` states of one row, `stride` apart. Each has `width` sums, and then the row's max and sum."""

    first: Array
    count: Size
    stride: int
    width: int

    def merge_into(self, state: Array, column: Size, lanes: int) -> None:
        b, row_max = self.first.builder, self._row_max()
        sums, row_sum = self._sums(column, lanes, _finite(b, row_max))
        state.store(column, sums)
        with b.if_(equal(column, 0)):
            state[self.width], state[self.width + 1] = row_max, row_sum

    def finish(self, kernel: GpuBuilder, form: Softmax, index: Index, column: Size, lanes: Lanes) -> None:
        """Normalise the sums from `column` on, and run the epilogue for `lanes` of the result at `index`."""
        row = (*index[:-1], 0)
        with kernel.given({form.row_max: self._row_max()}) as values:
            values[form.shift] = kernel.read(form.shift, row, SCALAR)
            sums, values[form.row_sum] = self._sums(column, lanes.width, values[form.shift])
            factor = kernel.read(form.factor, row, SCALAR)
        factor = kernel.b.let(1 / factor if form.divides else factor)
        blank = equal(form.logits.shape[-1], 0)
        if form.hides_nan:
            blank |= not_equal(factor, factor)
        kernel.finish_product(index, select(blank, 0, sums * factor), lanes)

    def _row_max(self) -> Expr:
        b = self.first.builder
        row_max = b.cell(Const(-math.inf, float32), "row_max")
        with b.loop(self.count, "part") as part:
            row_max.value = _larger(b, row_max.value, self.first[part * self.stride + self.width])
        return row_max.value

    def _sums(self, column: Size, lanes: int, shift: Expr) -> tuple[Expr, Expr]:
        b = self.first.builder
        sums, row_sum = b.cell(Const(0, float32, lanes), "sums"), b.cell(Const(0, float32), "row_sum")
        with b.loop(self.count, "part") as part:
            state = self.first.shifted(part * self.stride)
            share = _exp(b, state[self.width] - shift)
            sums.value = fma(state.load(column, lanes), share, sums.value)
            row_sum.value = fma(state[self.width + 1], share, row_sum.value)
        return sums.value, row_sum.value


def _larger(b: Builder, x: Expr, y: Expr) -> Expr:
    """It passes over a NaN, which still reaches the row's sum."""
    return b.intrinsic("maxnum.f32", (x, y), float32)[0]


def _finite(b: Builder, row_max: Expr) -> Expr:
    """What to subtract, so that keys that are all hidden make no NaN."""
    return _larger(b, row_max, _LOWEST)


def _exp(b: Builder, x: Expr) -> Expr:
    """The hardware's power of two is within 2 ulp. Scaling before subtracting would overflow on masks."""
    return b.intrinsic("nvvm.ex2.approx.ftz.f", (x * math.log2(math.e),), float32)[0]
