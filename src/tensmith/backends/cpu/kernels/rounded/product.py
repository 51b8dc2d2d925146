"""The GEMM of rounded rows and rounded weights. A matmul is a convolution whose window is one pixel.

    for each tap, and each block of its pixel:              # a segment
        sums = the microkernel, in int32
        totals += sums * column scales * row scales         # in float32

So every pixel keeps its own scale, and no row's result depends on another's.
"""

from collections.abc import Callable
from functools import partial

from tensmith.backends.cpu.kernels.builder import CpuBuilder, Prefetch
from tensmith.backends.cpu.kernels.gemm.blocking import Gemm, Multiply
from tensmith.backends.cpu.kernels.gemm.microkernel import LeftRows, MicroPanels, accumulate, by_height
from tensmith.backends.cpu.kernels.gemm.problems import IndirectConvolution
from tensmith.backends.cpu.kernels.rounded.formats import RowFormat
from tensmith.backends.cpu.kernels.rounded.weights import RoundedPanels
from tensmith.base.dtypes import float32, int32
from tensmith.compiler.fusion.claims import Claims
from tensmith.compiler.fusion.group import Group
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.scalar import Const, cast, fma, less
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Array
from tensmith.ops.routine import Loops, routine
from tensmith.ops.windows import Window


def _type(rows: Tensor, w: Tensor, *, windows: tuple[Window, ...], form: RowFormat) -> TensorType:
    return TensorType(float32, (rows.shape[0], *(window.count for window in windows), w.shape[-1]))


def _flops(rows: Tensor, w: Tensor, *, windows: tuple[Window, ...], form: RowFormat) -> Size:
    return 2 * product((rows.shape[0], *(window.count for window in windows), *w.shape))


@routine(_type, _flops)
def rounded_product(kernel: Loops, node: Node) -> None:
    """As `conv`, of the records that `round_rows` gives and a float32 weight."""
    assert isinstance(kernel, CpuBuilder)
    _RoundedGemm(kernel, _Problem(kernel, node)).emit_with_weights()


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
                for column in range(0, tile.width, tile.lanes):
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
        b, form, tile = self.b, self.form, self.tile
        records, columns = list(map(record, range(height))), range(0, tile.width, tile.lanes)
        tail, zero = right.shifted(form.depth * tile.width), Const(0, int32, tile.lanes)
        starts = {at: tail.load(tile.width + at, tile.lanes) if form.zero else zero for at in columns}
        totals = {(row, at): b.cell(starts[at], "sum") for row in range(height) for at in columns}
        accumulate(
            b, tile, height, MicroPanels(lambda _, row: records[row], form.depth, right), totals, ahead
        )
        steps = {at: tail.view(float32).load(at, tile.lanes) for at in columns}
        for row, words in enumerate(records):
            scale = words.view(float32)[form.scale_at]
            for at in columns:
                # The row's scale comes last, since it may be near either end of float32's range.
                value, place = cast(totals[row, at].value, float32) * steps[at], row * tile.width + at
                is_alone = self.segments == 1
                sums.store(
                    place, value * scale if is_alone else fma(value, scale, sums.load(place, tile.lanes))
                )
