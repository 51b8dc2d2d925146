"""The cache-blocked template for matmul and convolution.

The right operand's panels are taken in bands that fit in L2. A tile of left rows stays in L1 while it meets
each panel of a band, and meanwhile prefetches its share of the next band, so cold weights arrive in time. A
panel too deep for L2 is taken in slabs, and the sums wait in scratch between them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.backends.cpu.kernels.gemm.int16_accumulation import BoundedPanels, ShortSums
from tensmith.backends.cpu.kernels.gemm.microkernel import (
    Terms,
    Tile,
    choose_tile,
    multiply,
    prefetch_pace,
    split_evenly,
)
from tensmith.backends.cpu.kernels.gemm.packing import Panels, pack_panel
from tensmith.backends.cpu.kernels.gemm.problems import Convolution, MatrixProduct, Product
from tensmith.compiler.kernels.builder import Packing
from tensmith.ir.expr.dots import BYTE_PAIRS
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import Expr, equal, expr, less, not_equal
from tensmith.ir.expr.size import Size, at_most, ceil_div, maximum, product, variable
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import Lanes, vector_loop
from tensmith.ops.contraction import matmul

BAND_SHARE = 4  # a band takes this fraction of L2, which also holds the next band and passing rows
BLOCK_SHARE = 8  # rows that are reread for each band take this many L2s, so they stay in L3
MOST_STREAMED_ROWS = 4
LEAST_STREAMED_DEPTH = 256  # shorter streams end before the CPU has noticed them
LONG_TASK_TILES = 24  # enough to pay for packing a band, or for fetching each of its slabs


def gemm_kernel(kernel: CpuBuilder) -> None:
    node = kernel.group.product
    assert node is not None
    problem = MatrixProduct(kernel, node) if node.op is matmul else Convolution(kernel, node)
    if problem.dot is BYTE_PAIRS:
        _ShortSumContraction(kernel, problem).stream_bands()
        return
    contraction = _Contraction(kernel, problem)
    if not kernel.is_weight(problem.right):
        contraction.pack_bands()
    elif at_most(contraction.panel_size, 2 * contraction.band_size):
        contraction.stream_bands()
    else:
        contraction.stream_slabs()


class _Contraction:
    band_share = BAND_SHARE

    def __init__(self, kernel: CpuBuilder, problem: Product) -> None:
        self.kernel, self.b, self.problem = kernel, kernel.b, problem
        self.tile = tile = choose_tile(kernel, problem.node.dtype, problem.rows, problem.columns, problem.dot)
        self.tiles = split_evenly(problem.rows, tile.rows)
        if kernel.is_weight(problem.right) and at_most(LEAST_STREAMED_DEPTH, problem.depth):
            # Rows are dealt evenly, so a tile that is half empty has a panel to itself, or nearly.
            alone = tile.rows if self.tiles.count == 1 else tile.rows // 2
            self.tile = replace(tile, streamed_rows=min(alone, MOST_STREAMED_ROWS))
        self.l2_size = kernel.target.l2_bytes // tile.dtype.itemsize  # sizes are in elements
        self.band_size = self.l2_size // kernel.choices.number("band share", self.band_share, 2, 4, 8, 1, 16)
        self.panel_size, self.trips = self._panel()
        band_panels = maximum(self.band_size // maximum(self.panel_size, 1), 1)
        self.bands = split_evenly(ceil_div(problem.columns, tile.width), band_panels)
        problem.prepare(tile)

    def _panel(self) -> tuple[Size, Size]:
        """The size of a panel, and the trips that the innermost loop takes over it."""
        segments, depth = self.problem.segments, self.problem.depth
        return segments * depth * self.tile.width, segments * (depth // self.tile.unroll)

    def stream_bands(self) -> None:
        """A task is one tile by one band of weights. Neighbouring tasks share the band."""
        b, problem = self.b, self.problem
        fitting = BLOCK_SHARE * self.l2_size // (problem.depth * self.tile.rows)
        blocks = split_evenly(self.tiles.count, maximum(fitting, LONG_TASK_TILES))
        shape = (problem.batches, blocks.count, self.bands.count, blocks.longest)
        steps = self.trips
        pace = b.index(prefetch_pace(self.tile, self.panel_size, blocks.longest * steps), "pace")
        with self.kernel.task_loop(product(shape)) as task:
            batch, block, band, turn = unflatten(task, shape)
            first_tile, tile_count = blocks.run(b, block)
            first_panel, panel_count = self.bands.run(b, band)
            panels = self._weights(batch, first_panel)

            def ahead(number: Size) -> tuple[Array, Size] | None:
                start = panel_count * self.panel_size + (turn * panel_count + number) * steps * pace
                return None if self.bands.count == 1 else (panels.shifted(start), pace)

            with b.if_(less(turn, tile_count)):
                self._tile_by_band(batch, first_tile + turn, (first_panel, panel_count), panels, ahead)

    def stream_slabs(self) -> None:
        """A task is one block of tiles by one panel of weights."""
        b, problem, tile = self.b, self.problem, self.tile
        by_segment = problem.segments != 1
        units, unit_depth = (problem.segments, problem.depth) if by_segment else (problem.depth, 1)
        slabs = split_evenly(units, maximum(self.band_size // (unit_depth * tile.width), 1))
        blocks = split_evenly(self.tiles.count, LONG_TASK_TILES)
        held = self.kernel.scratch(tile.dtype, blocks.longest * tile.rows * tile.width)
        shape = (problem.batches, blocks.count, self.bands.total)
        with self.kernel.task_loop(product(shape)) as task, b.loop(slabs.count, "slab") as slab:
            batch, block, panel = unflatten(task, shape)
            first_tile, tile_count = blocks.run(b, block)
            start, length = slabs.run(b, slab)
            weights = self._weights(batch, panel).shifted(start * unit_depth * tile.width)
            size, steps = (
                length * unit_depth * tile.width,
                b.index(length * unit_depth // self.tile.unroll, "steps"),
            )
            pace = b.index(prefetch_pace(tile, size, tile_count * steps), "pace")
            with b.loop(tile_count, "tile") as turn:
                first, height = self.tiles.run(b, first_tile + turn)
                rows, sums = (
                    problem.tile_rows(tile, batch, first),
                    held.shifted(turn * tile.rows * tile.width),
                )
                if by_segment:
                    terms = Terms(
                        lambda segment, row: rows(start + segment, row), unit_depth, weights, length
                    )
                else:
                    terms = Terms(
                        lambda _, row: rows(0, row).view(tile.dtype).shifted(start), length, weights
                    )
                self._multiply(
                    height, terms, sums, less(0, slab), (weights.shifted(size + turn * steps * pace), pace)
                )
                with b.if_(equal(slab, slabs.count - 1)):
                    finish_tile(self.kernel, problem, tile, batch, (first, height), panel, sums)

    def pack_bands(self) -> None:
        """A task is one block of tiles by one band, which it packs unless the task before it did."""
        b, problem = self.b, self.problem
        blocks = split_evenly(self.tiles.count, LONG_TASK_TILES)
        panels = self.kernel.scratch(self.tile.dtype, self.bands.longest * self.panel_size)
        packed = b.cell(expr(-1), "packed")
        shape = (problem.batches, self.bands.count, blocks.count)
        with self.kernel.task_loop(product(shape)) as task:
            batch, band, block = unflatten(task, shape)
            first_panel, panel_count = self.bands.run(b, band)
            with b.if_(not_equal(packed.value, task // blocks.count)), b.loop(panel_count, "panel") as number:
                panel = panels.shifted(number * self.panel_size)
                pack_panel(self.kernel, self.tile, problem.right_matrix(batch), first_panel + number, panel)
            packed.value = task // blocks.count
            first_tile, tile_count = blocks.run(b, block)
            with b.loop(tile_count, "tile") as turn:
                self._tile_by_band(
                    batch, first_tile + turn, (first_panel, panel_count), panels, lambda _: None
                )

    def _weights(self, batch: Size, panel: Size) -> Array:
        panels, matrix = self.problem.weight_panels(self.tile, batch)
        weights = self.kernel.array(self.problem.right, self._packing(panels)).view(self.tile.dtype)
        return weights.shifted((matrix * self.bands.total + panel) * self.panel_size)

    def _packing(self, panels: Panels) -> Packing:
        return panels

    def _tile_by_band(
        self,
        batch: Size,
        number: Size,
        band: tuple[Size, Size],
        panels: Array,
        ahead: Callable[[Size], tuple[Array, Size] | None],
    ) -> None:
        b, problem, tile = self.b, self.problem, self.tile
        first, height = self.tiles.run(b, number)
        rows = problem.tile_rows(tile, batch, first)
        sums = b.allocate(tile.dtype, tile.rows * tile.width, "sums")
        with b.loop(band[1], "panel") as panel:
            terms = Terms(rows, problem.depth, panels.shifted(panel * self.panel_size), problem.segments)
            self._multiply(height, terms, sums, None, ahead(panel))
            finish_tile(self.kernel, problem, tile, batch, (first, height), band[0] + panel, sums)

    def _multiply(
        self,
        height: Size,
        terms: Terms,
        sums: Array,
        resume: Expr | None,
        prefetch: tuple[Array, Size] | None,
    ) -> None:
        tile, heights = self.tile, self.tiles.lengths(self.tile.rows)
        multiply(
            self.b, tile, height, heights, terms, lambda row: sums.shifted(row * tile.width), resume, prefetch
        )


class _ShortSumContraction(_Contraction):
    """The same tasks, with the products of `short_sums`."""

    band_share = BAND_SHARE // 2  # rows are copied and measured again for each band

    def __init__(self, kernel: CpuBuilder, problem: Product) -> None:
        super().__init__(kernel, problem)
        self.short_sums = ShortSums(kernel, problem, self.tile, self.tiles.lengths(self.tile.rows))

    def _panel(self) -> tuple[Size, Size]:
        packing = self._packing(self.problem.weight_panels(self.tile, 0)[0])
        return packing.size, packing.runs

    def _packing(self, panels: Panels) -> BoundedPanels:
        return BoundedPanels(panels)

    def _tile_by_band(
        self,
        batch: Size,
        number: Size,
        band: tuple[Size, Size],
        panels: Array,
        ahead: Callable[[Size], tuple[Array, Size] | None],
    ) -> None:
        b, problem, tile = self.b, self.problem, self.tile
        first, height = self.tiles.run(b, number)
        self.short_sums.take(problem.tile_rows(tile, batch, first), height)
        sums = b.allocate(tile.dtype, tile.rows * tile.width, "sums")
        with b.loop(band[1], "panel") as panel:
            self.short_sums.multiply(height, panels.shifted(panel * self.panel_size), sums, ahead(panel))
            finish_tile(self.kernel, problem, tile, batch, (first, height), band[0] + panel, sums)


class Results(Protocol):
    rows: Size
    columns: Size

    def result_index(self, batch: Size, row: Size, column: Size) -> Index: ...


def finish_tile(
    kernel: CpuBuilder,
    problem: Results,
    tile: Tile,
    batch: Size,
    rows: tuple[Size, Size],
    panel: Size,
    sums: Array,
) -> None:
    """Run the epilogue on a tile's sums. They pass through L1, so one copy of its code serves every row."""
    b, column = kernel.b, variable("column", problem.columns)
    count = tile.width // tile.chunk
    panel = b.index(panel, "panel", ceil_div(problem.columns, tile.width))

    def finish(lanes: Lanes) -> None:
        with b.loop(rows[1], "row") as row:
            index = problem.result_index(batch, b.index(rows[0] + row, "row", problem.rows), column)
            value = sums.load(row * tile.width + lanes.start - panel * tile.width, lanes.width)
            kernel.finish_product(index, value, lanes)

    vector_loop(b, column, problem.columns, tile.chunk, finish, (panel * count, count))
