"""The GEMM of rounded rows and rounded weights. A matmul is a convolution whose window is one pixel.

    for each tap, and each block of its pixel:              # a segment
        sums = the microkernel, in int32
        totals += sums * column scales * row scales         # in float32

So every pixel keeps its own scale, and no row's result depends on another's.
"""

from collections.abc import Callable
from functools import partial

from tensmith.backends.cpu.isa.base import MatrixUnit
from tensmith.backends.cpu.kernels.builder import CpuBuilder, Prefetch
from tensmith.backends.cpu.kernels.gemm.blocking import Gemm, Multiply
from tensmith.backends.cpu.kernels.gemm.matrix_units import unit_for
from tensmith.backends.cpu.kernels.gemm.microkernel import (
    LeftRows,
    MicroPanels,
    Rows,
    Tile,
    accumulate,
    by_height,
)
from tensmith.backends.cpu.kernels.gemm.problems import GemmProblem, IndirectConvolution
from tensmith.backends.cpu.kernels.gemm.templates import UnitGemm
from tensmith.backends.cpu.kernels.rounded.formats import RUN, RowFormat
from tensmith.backends.cpu.kernels.rounded.weights import RoundedPanels
from tensmith.base.dtypes import float32, int32
from tensmith.compiler.fusion.claims import Claims
from tensmith.compiler.fusion.group import Group
from tensmith.ir.expr.dots import BYTE_PAIRS, joined_halves
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.scalar import Const, Expr, cast, fma, less, select
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Array
from tensmith.ops.routine import Loops, routine
from tensmith.ops.windows import Window

Sums = Callable[[int, int], Expr]  # a vector of int32, for a row of a tile and the column where it starts


def _type(rows: Tensor, w: Tensor, *, windows: tuple[Window, ...], form: RowFormat) -> TensorType:
    return TensorType(float32, (rows.shape[0], *(window.count for window in windows), w.shape[-1]))


def _flops(rows: Tensor, w: Tensor, *, windows: tuple[Window, ...], form: RowFormat) -> Size:
    return 2 * product((rows.shape[0], *(window.count for window in windows), *w.shape))


@routine(_type, _flops)
def rounded_product(kernel: Loops, node: Node) -> None:
    """As `conv`, of the records that `round_rows` gives and a float32 weight."""
    assert isinstance(kernel, CpuBuilder)
    problem = _Problem(kernel, node)
    if unit := unit_for(kernel, problem.dot, problem.rows, problem.columns, problem.form.depth):
        _RoundedUnitGemm(kernel, problem, unit).emit()
    else:
        _RoundedGemm(kernel, problem).emit_with_weights()


def rounded_product_pattern(claims: Claims, node: Node) -> Group | None:
    return claims.with_epilogue(node) if node.op is rounded_product else None


class _Problem(IndirectConvolution):
    """A pixel's channels are the words of its records. Those of the padding have a scale of zero."""

    def __init__(self, kernel: CpuBuilder, node: Node) -> None:
        self.form: RowFormat = node.attributes["form"]
        super().__init__(kernel, node, self.form.groups)
        self.dot = self.form.dot
        self.depth = self._channels = self.form.blocks * self.form.pitch

    def _last_taps_adjoin(self) -> bool:
        return False


class _RoundedGemm(Gemm):
    def __init__(self, kernel: CpuBuilder, problem: _Problem) -> None:
        self.form, self.segments = problem.form, problem.segments * problem.form.blocks
        super().__init__(kernel, problem)
        self._columns = range(0, self.tile.width, self.tile.lanes)
        self._totals = kernel.scratch(int32, self.tile.rows * self.tile.width * self.form.in_runs)

    @property
    def _panels(self) -> RoundedPanels:
        taps, columns = static_shape((self.problem.segments, self.problem.columns))
        return RoundedPanels(self.form, taps, columns, self.tile.width)

    def _panel(self) -> tuple[Size, Size]:
        trips = self.segments * (self.form.depth // self.tile.unroll)
        return product(self._panels.shape[2:]), trips

    def _units(self) -> tuple[Size, Size]:
        return self.segments, self._panels.segment_rows

    def _weights(self, batch: Size, panel: Size) -> Array:
        words = self.kernel.array(self.problem.right, self._panels).view(int32)
        return words.shifted((batch * self.nc_blocks.total + panel) * self.panel_size)

    def _multiplier(self, batch: Size, first: Size, height: Size) -> Multiply:
        rows = self.problem.tile_rows(self.tile, batch, first)
        return lambda panel, sums, ahead: self._add_units(
            rows, height, panel, (0, self.segments), sums, ahead
        )

    def _add_units(
        self, rows: LeftRows, height: Size, panel: Array, kc: tuple[Size, Size], sums: Array, ahead: Prefetch
    ) -> None:
        b, form, tile = self.b, self.form, self.tile
        if self.segments > 1:
            with b.if_(less(kc[0], 1)), b.loop(tile.rows, "row") as row:
                for column in self._columns:
                    sums.store(row * tile.width + column, Const(0, float32, tile.lanes))
        with b.loop(kc[1], "segment") as nth:
            segment = b.index(kc[0] + nth, "segment", self.segments)
            right = panel.shifted(segment * self._panels.segment_rows * tile.width)
            later = ahead and (ahead[0].shifted(nth * (form.depth // tile.unroll) * ahead[1]), ahead[1])

            def record(row: int) -> Array:
                return (
                    rows(segment // form.blocks, row).view(int32).shifted(segment % form.blocks * form.pitch)
                )

            by_height(b, height, self.heights, partial(self._add_segment, record, right, sums, later))

    def _add_segment(
        self, record: Callable[[int], Array], right: Array, sums: Array, ahead: Prefetch, height: int
    ) -> None:
        form, tile, records = self.form, self.tile, list(map(record, range(height)))
        totals = (self._sum_in_runs if form.in_runs else self._sum)(records, right, ahead)
        scales = right.shifted(self._panels.scales_at * tile.width).view(float32)
        steps = {at: scales.load(at, tile.lanes) for at in self._columns}
        for row, words in enumerate(records):
            scale = words.view(float32)[form.scale_at]
            for at in self._columns:
                # The row's scale comes last, since it may be near either end of float32's range.
                value, place = cast(totals(row, at), float32) * steps[at], sums.shifted(row * tile.width + at)
                place.store(
                    0, fma(value, scale, place.load(0, tile.lanes)) if self.segments > 1 else value * scale
                )

    def _sum(self, records: list[Array], right: Array, ahead: Prefetch) -> Sums:
        b, form, tile = self.b, self.form, self.tile
        last, zero = (self._panels.segment_rows - 1) * tile.width, Const(0, int32, tile.lanes)
        starts = {at: right.load(last + at, tile.lanes) if form.zero else zero for at in self._columns}
        totals = {(row, at): b.cell(starts[at], "sum") for row in range(len(records)) for at in self._columns}
        panels = MicroPanels(lambda _, row: records[row], form.depth, right)
        accumulate(b, tile, len(records), panels, totals, ahead)
        return lambda row, at: totals[row, at].value

    def _sum_in_runs(self, records: list[Array], right: Array, ahead: Prefetch) -> Sums:
        """A run's weights are in registers, which leaves none for the sums."""
        b, tile, totals = self.b, self.tile, Rows(self._totals, self.tile.width)
        for at in range(0, len(records) * tile.width, tile.lanes):
            self._totals.store(at, Const(0, int32, tile.lanes))
        with b.loop(self.form.depth // RUN, "run", hot=True) as run:
            if ahead is not None:
                for trip in range(RUN // tile.unroll):
                    b.prefetch(ahead[0].address((run * (RUN // tile.unroll) + trip) * ahead[1]), 2)
            rows = Rows(right.shifted(run * (RUN + 1) * tile.width), tile.width)
            starts, *weights = (
                [rows[n].load(at, tile.lanes) for at in self._columns] for n in range(RUN + 1)
            )
            for row, words in enumerate(records):
                halves = starts
                for step, vectors in enumerate(weights):
                    word = words[run * RUN + step]
                    halves = [b.let(BYTE_PAIRS(word, *pair)) for pair in zip(vectors, halves)]
                for at, half in zip(self._columns, halves):
                    totals[row].store(at, joined_halves(half, totals[row].load(at, tile.lanes)))
        return lambda row, at: totals[row].load(at, tile.lanes)


class _RoundedUnitGemm(UnitGemm):
    sums_together = False

    def __init__(self, kernel: CpuBuilder, problem: _Problem, unit: MatrixUnit) -> None:
        self.form, segments = problem.form, problem.segments * problem.form.blocks
        super().__init__(kernel, problem, unit, segments, self.form.depth)
        self._row_scales = kernel.scratch(float32, segments * self.tile.rows)
        self._totals = kernel.scratch(int32, self.tile.rows * self.tile.width)

    def _plain_panels(self, problem: GemmProblem, tile: Tile) -> tuple[RoundedPanels, int]:
        taps, columns = static_shape((problem.segments, problem.columns))
        panels = RoundedPanels(self.form, taps, columns, tile.width)
        return panels, panels.segment_rows - self.form.depth

    def _weights(self, batch: Size, panel: Size) -> Array:
        words = self.kernel.array(self.problem.right, self.packing).view(int32)
        return words.shifted((batch * self.nc_blocks.total + panel) * self.panel_size)

    def _pack_row(self, row: Size, source: Callable[[Size], Array]) -> None:
        form = self.form

        def record(segment: Size) -> Array:
            words = source(segment // form.blocks).view(int32).shifted(segment % form.blocks * form.pitch)
            self._row_scales[segment * self.tile.rows + row] = words.view(float32)[form.scale_at]
            return words

        self.microkernel.pack_row(row, record)

    def _multiply(self, panel: Array, height: Size, sums: Array, ahead: Prefetch) -> None:
        b, width, (_, segments, rows, _) = self.b, self.tile.width, self.packing.shape
        with b.loop(segments, "segment") as segment:
            right = panel.shifted(segment * rows * width)
            later = ahead and (ahead[0].shifted(segment * (self.trips // segments) * ahead[1]), ahead[1])
            self.microkernel.multiply(segment, right, height, self._totals, later)
            steps = right.view(float32).load(self.packing.padded * width, width)
            starts = right.load((rows - 1) * width, width) if self.form.zero else 0
            with b.loop(height, "row") as row:
                value = cast(self._totals.load(row * width, width) + starts, float32) * steps
                old = select(less(0, segment), sums.load(row * width, width), 0) if segments > 1 else 0
                sums.store(row * width, fma(value, self._row_scales[segment * self.tile.rows + row], old))
