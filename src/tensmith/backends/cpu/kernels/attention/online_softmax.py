"""A softmax that meets its row a block at a time, and is normalised only after the second product."""

import math

import numpy as np

from tensmith.backends.cpu.kernels.attention.mask_bounds import Span
from tensmith.backends.cpu.kernels.attention.operands import Operands, padded
from tensmith.backends.cpu.kernels.builder import CACHE_LINE
from tensmith.compiler.passes.softmax_form import Softmax
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import Const, Expr, equal, fma, larger, not_equal, primitive, select
from tensmith.ir.expr.size import Size, ceil_div, round_up, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import SCALAR, Lanes, across_lanes, vector_loop


class RunningSoftmax:
    """A row's record has its weighted sums of values, then a vector of sums of the weights, then its peak.

    Both sums are relative to the peak so far, and shrink when that rises.
    """

    def __init__(self, operands: Operands, form: Softmax, logits: Node, granule: int) -> None:
        self._operands, self._form, self._logits = operands, form, logits
        self._kernel, self._b, self._dtype = operands.kernel, operands.kernel.b, operands.dtype
        self.width = 2 * operands.lanes  # a pass may touch this many scores past the end of its span
        self._total = round_up(operands.width, math.lcm(granule, self.width))
        self._peak = self._total + self.width
        self.record_size = self._peak + max(CACHE_LINE // self._dtype.itemsize, self.width)
        self._lowest = float(np.finfo(self._dtype.numpy).min)

    def start(self, record: Array) -> None:
        with self._b.loop(self._peak // self.width, "v") as v:
            record.store(v * self.width, Const(0, self._dtype, self.width))
        record[self._peak] = -math.inf

    def find_peak(self, record: Array, index: Index, scores: Array, span: Span) -> None:
        """Turn a row's scores, which are indexed by key, into logits, and note their peak in the record."""
        kernel, b, first = self._kernel, self._b, self._operands.first.node
        key, peak = variable("key", self._operands.keys), b.cell(Const(-math.inf, self._dtype, self.width))

        def step(lanes: Lanes) -> None:
            lanes = lanes.moved(span.first)
            with kernel.given({first: scores.load(lanes.start, self.width)}):
                logits = padded(kernel.read(self._logits, (*index, key), lanes), lanes, -math.inf)
            if self._logits is not first or lanes.mask is not None:
                scores.store(lanes.start, logits)
            peak.value = larger(peak.value, logits)

        vector_loop(b, key, span.count, self.width, step)
        record[self._peak + 1] = across_lanes("fmax", peak.value)

    def weigh(self, record: Array, scores: Array, span: Span, outer: Span) -> None:
        """Turn the logits in `span` into weights, and make the rest of `outer` zero."""
        b, width, old = self._b, self.width, record[self._peak]
        record[self._peak] = peak = b.let(larger(old, record[self._peak + 1]))
        shift = b.let(larger(peak, self._lowest))  # so that a block of minus infinity makes no NaN
        with b.if_((peak > old) & (old > -math.inf)):
            shrink = b.let(_exp(old - shift))
            with b.loop(self._peak // width, "v") as v:
                record.store(v * width, record.load(v * width, width) * shrink)
        total, vectors = b.cell(record.load(self._total, width), "total"), ceil_div(span.count, width)
        with b.loop(vectors, "v") as v:
            weights = b.let(_exp(scores.load(span.first + v * width, width) - shift))
            scores.store(span.first + v * width, weights)
            total.value += weights
        record.store(self._total, total.value)
        if span is not outer:
            with b.loop(span.first, "key", begin=outer.first) as key:
                scores[key] = 0
            with b.loop(ceil_div(outer.end - span.first, width), "v", begin=vectors) as v:
                scores.store(span.first + v * width, Const(0, self._dtype, width))

    def finish(self, record: Array, parts: Size, stride: Size, index: Index) -> None:
        """Merge the records of the parts of a row, which are `stride` apart, and run the epilogue."""
        kernel, b, form, operands = self._kernel, self._b, self._form, self._operands
        peak = b.cell(Const(-math.inf, self._dtype), "peak")
        with b.loop(parts, "part") as part:
            peak.value = larger(peak.value, record[part * stride + self._peak])
        with kernel.given({form.peak: peak.value}) as values:
            shift = values[form.shift] = kernel.read(form.shift, (*index, 0), SCALAR)
            total = b.cell(Const(0, self._dtype, self.width), "total")
            with b.loop(parts, "part") as part:
                own = record.shifted(part * stride)
                below = own[self._peak] - shift
                share = b.cell(Const(1, self._dtype), "share")
                with b.if_(not_equal(below, 0)):
                    share.value = _exp(below)
                own[self._peak] = share.value
                total.value = fma(own.load(self._total, self.width), share.value, total.value)
            values[form.total] = b.let(across_lanes("sum", total.value))
            factor = kernel.read(form.factor, (*index, 0), SCALAR)
        factor = b.let(1 / factor if form.divides else factor)
        blank = equal(operands.keys, 0)
        if form.hides_nan:
            blank |= not_equal(factor, factor)
        column = variable("column", operands.width)

        def step(lanes: Lanes) -> None:
            sums = b.cell(Const(0, self._dtype, lanes.width), "sums")
            with b.loop(parts, "part") as part:
                own = record.shifted(part * stride)
                sums.value = fma(own.load(lanes.start, lanes.width), own[self._peak], sums.value)
            kernel.finish_product((*index, column), select(blank, 0, sums.value * factor), lanes)

        vector_loop(b, column, operands.width, self.width, step)


def _exp(x: Expr) -> Expr:
    return primitive("exp_of_nonpositive", x)
