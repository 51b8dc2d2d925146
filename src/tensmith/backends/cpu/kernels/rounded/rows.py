"""Rounds rows to integers: alone, or as the last pass of the row reduction that gives them."""

from dataclasses import replace
from functools import reduce

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.backends.cpu.kernels.rounded.formats import RowFormat, hadamard
from tensmith.backends.cpu.kernels.rounded.scaling import as_scale, magnitude, norm_of, rounded
from tensmith.backends.cpu.kernels.row_reduction import RowPasses
from tensmith.base.dtypes import float32, int32
from tensmith.compiler.fusion.claims import Claims
from tensmith.compiler.fusion.group import Group
from tensmith.compiler.fusion.patterns import row_reduction_pattern
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, Expr, bitcast, cast, fma, iota, larger, select, splat
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import across_lanes
from tensmith.ops.routine import Loops, routine

CHAINS = 4  # of multiply-adds, to hide their latency
FLOPS = 8  # for each number


def _type(x: Tensor, factors: Tensor, *, form: RowFormat) -> TensorType:
    return TensorType(int32, (*x.shape[:-1], form.groups * form.blocks * form.pitch))


@routine(_type, lambda x, factors, form: FLOPS * product(x.shape))
def round_rows(kernel: Loops, node: Node) -> None:
    """The records of `x * factors`, where `factors` is `[groups, blocks * size]`, padded with anything."""
    assert isinstance(kernel, CpuBuilder)
    (x, factors), form = node.inputs, node.attributes["form"]
    rounder = RowRounder(kernel, form, factors)
    passes = RowPasses(kernel) if kernel.group.row_reduction else None
    held = kernel.scratch(float32, x.shape[-1] if passes else 0)
    with kernel.task_loop(product(x.shape[:-1])) as row:
        if passes:
            passes.emit(unflatten(row, x.shape[:-1]), {}, lambda at, y, lanes: lanes.store(held, at, y))
        source = held if passes else kernel.array(x).shifted(row * x.shape[-1])
        rounder.emit(source, kernel.output.shifted(row * node.shape[-1]))


def rounding_pattern(claims: Claims, node: Node) -> Group | None:
    """A row reduction whose result is only rounded."""
    group = row_reduction_pattern(claims, node)
    user = group and claims.only_user(group.root)
    return replace(group, root=user, epilogue=[user]) if group and user and user.op is round_rows else None


class RowRounder:
    """One pass scales, transforms and measures a block, into L1. Another rounds it."""

    def __init__(self, kernel: CpuBuilder, form: RowFormat, factors: Node) -> None:
        self.b, self.form, self._factors = kernel.b, form, kernel.array(factors)
        self._vectors = -(-form.size // form.lanes)
        self._held = kernel.scratch(float32, self._vectors * form.lanes)

    def emit(self, row: Array, records: Array) -> None:
        b, form = self.b, self.form
        whole, rest = divmod(form.channels, form.size)

        def block(group: Size, nth: Size, count: int) -> None:
            number = group * form.blocks + nth
            source = row.shifted(group * form.channels + nth * form.size)
            scale = self._measure(source, self._factors.shifted(number * form.size), count)
            self._round(scale, records.shifted(number * form.pitch))

        with b.loop(form.groups, "group") as group:
            with b.loop(min(whole, form.blocks), "block") as nth:
                block(group, nth, form.size)
            for last in range(whole, form.blocks):
                block(group, last, rest if last == whole else 0)

    def _measure(self, source: Array, factors: Array, count: int) -> Expr:
        """Give the scale of a block of `count` numbers. It is not finite if one of them is not."""
        b, form, lanes, held = self.b, self.form, self.form.lanes, self._held
        span = max(form.radix, CHAINS)
        zero = Const(0, float32 if form.by_norm else int32, lanes)
        totals = [b.cell(zero, "total") for _ in range(min(CHAINS, self._vectors))]

        def load(at: Size, present: int) -> Expr:
            if present <= 0:
                return Const(0, float32, lanes)
            mask = present if present < lanes else None
            value = source.load(at, lanes, mask) * factors.load(at, lanes, mask)
            return value if mask is None else select(iota(lanes, int32) < mask, value, 0)

        def take(first: Size, vectors: int, present: int) -> None:
            values = [load((first + at) * lanes, present - at * lanes) for at in range(vectors)]
            mixed = (
                y for at in range(0, vectors, form.radix) for y in hadamard(values[at : at + form.radix])
            )
            for at, value in enumerate(map(b.let, mixed)):
                held.store((first + at) * lanes, value)
                total = totals[at % len(totals)]
                old = total.value
                total.value = fma(value, value, old) if form.by_norm else larger(old, magnitude(value))

        spans = count // (span * lanes)
        with b.loop(spans, "span") as nth:
            take(nth * span, span, span * lanes)
        for first in range(spans * span, self._vectors, span):
            take(first, min(span, self._vectors - first), count - first * lanes)
        if not form.by_norm:
            return bitcast(across_lanes("max", reduce(larger, (each.value for each in totals))), float32)
        squares = across_lanes("sum", reduce(Expr.__add__, (each.value for each in totals)))
        return norm_of(b, squares, self._vectors, lambda at: held.load(at * lanes, lanes))

    def _round(self, scale: Expr, record: Array) -> None:
        b, form = self.b, self.form
        scale = as_scale(b, scale)
        factor, levels = b.let(splat(form.levels / scale, form.lanes)), record.view(form.dot.left)

        def store(vector: Size) -> None:
            value = self._held.load(vector * form.lanes, form.lanes)
            levels.store(vector * form.lanes, cast(rounded(value, factor, form.zero), levels.dtype))

        with b.loop(self._vectors // CHAINS, "span") as nth:
            for at in range(CHAINS):
                store(nth * CHAINS + at)
        for vector in range(self._vectors // CHAINS * CHAINS, self._vectors):
            store(vector)
        record.view(float32)[form.scale_at] = scale
