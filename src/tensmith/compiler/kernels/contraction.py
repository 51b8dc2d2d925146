"""The cache-blocked template for matmul and convolution.

The right operand's panels are taken in bands that fit in L2. A tile of left rows stays in L1 while it meets
each panel of a band, and meanwhile prefetches its share of the next band, so cold weights arrive in time.
Tasks are ordered by batch, block of rows, band and tile, so neighbouring tasks share a band.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tensmith.compiler.kernels.kernel import KernelBuilder
from tensmith.compiler.kernels.panels import pack_panel
from tensmith.compiler.kernels.products import Convolution, MatrixProduct, Product
from tensmith.compiler.kernels.tile import (
    UNROLL,
    EvenSplit,
    Terms,
    Tile,
    choose_tile,
    multiply,
    prefetch_pace,
    split_evenly,
)
from tensmith.compiler.ops.contraction import matmul
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import expr, less, not_equal
from tensmith.ir.expr.size import Size, ceil_div, maximum, product, variable
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import Lanes, vector_loop

BAND_SHARE = 4  # a band takes this fraction of L2, which also holds the next band and passing rows
BLOCK_SHARE = 8  # rows that are reread for each band take this many L2s, so they stay in L3
PACKED_TILES = 24  # tiles in a task that packs its own band, to pay for the packing


@dataclass(frozen=True)
class Blocking:
    tile: Tile
    tiles: EvenSplit  # rows into tiles
    blocks: EvenSplit  # tiles into blocks
    bands: EvenSplit  # panels into bands
    panel_size: Size  # elements

    @property
    def band_panels(self) -> Size:
        return ceil_div(self.bands.total, self.bands.count)


def contraction_kernel(kernel: KernelBuilder) -> None:
    node = kernel.group.product
    assert node is not None
    problem = MatrixProduct(kernel, node) if node.op is matmul else Convolution(kernel, node)
    constant = kernel.is_weight(problem.right)
    blocking = _choose_blocking(kernel, problem, constant)
    problem.prepare(blocking.tile)
    (_with_weights if constant else _with_packing)(kernel, problem, blocking)


def _choose_blocking(kernel: KernelBuilder, problem: Product, constant: bool) -> Blocking:
    tile = choose_tile(kernel.target, problem.node.dtype, problem.columns)
    depth = maximum(problem.segments * problem.depth, 1)
    l2 = kernel.target.l2_bytes // tile.dtype.itemsize
    tiles = split_evenly(problem.rows, tile.rows)
    block = maximum(BLOCK_SHARE * l2 // (maximum(problem.depth, 1) * tile.rows), PACKED_TILES)
    band = maximum(l2 // BAND_SHARE // (depth * tile.width), 1)
    return Blocking(
        tile,
        tiles,
        split_evenly(tiles.count, block if constant else PACKED_TILES),
        split_evenly(ceil_div(problem.columns, tile.width), band),
        problem.segments * problem.depth * tile.width,
    )


def _with_weights(kernel: KernelBuilder, problem: Product, blocking: Blocking) -> None:
    """A task is one tile by one band."""
    b, tile = kernel.b, blocking.tile
    block_tiles = ceil_div(blocking.blocks.total, blocking.blocks.count)
    shape = (problem.batches, blocking.blocks.count, blocking.bands.count, block_tiles)
    steps = problem.segments * (problem.depth // UNROLL)
    pace = b.index(prefetch_pace(tile, blocking.panel_size, block_tiles * steps), "pace")
    with kernel.task_loop(product(shape)) as task:
        batch, block, band, turn = unflatten(task, shape)
        first_tile, tile_count = blocking.blocks.run(b, block)
        first_panel, panel_count = blocking.bands.run(b, band)
        packing, matrix = problem.weight_panels(tile, batch)
        weights = kernel.array(problem.right, packing)
        panels = weights.shifted((matrix * blocking.bands.total + first_panel) * blocking.panel_size)

        def ahead(number: Size) -> tuple[Array, Size]:
            share = (turn * panel_count + number) * steps * pace
            return panels.shifted(panel_count * blocking.panel_size + share), pace

        with b.if_(less(turn, tile_count)):
            band_run = (first_panel, panel_count)
            prefetch = None if blocking.bands.count == 1 else ahead
            _tile_by_band(kernel, problem, blocking, batch, first_tile + turn, band_run, panels, prefetch)


def _with_packing(kernel: KernelBuilder, problem: Product, blocking: Blocking) -> None:
    """A task is one block by one band, which it packs unless the task before it did."""
    b, tile = kernel.b, blocking.tile
    panels = kernel.scratch(tile.dtype, blocking.band_panels * blocking.panel_size)
    packed = b.cell(expr(-1), "packed")
    shape = (problem.batches, blocking.bands.count, blocking.blocks.count)
    with kernel.task_loop(product(shape)) as task:
        batch, band, block = unflatten(task, shape)
        first_panel, panel_count = blocking.bands.run(b, band)
        with b.if_(not_equal(packed.value, task // shape[-1])), b.loop(panel_count, "panel") as number:
            pack_panel(
                kernel,
                tile,
                lambda reader, k, column, lanes: problem.right_element(reader, batch, k, column, lanes),
                problem.segments * problem.depth,
                problem.columns,
                first_panel + number,
                panels.shifted(number * blocking.panel_size),
            )
        packed.value = task // shape[-1]
        first_tile, tile_count = blocking.blocks.run(b, block)
        with b.loop(tile_count, "tile") as turn:
            _tile_by_band(
                kernel, problem, blocking, batch, first_tile + turn, (first_panel, panel_count), panels
            )


def _tile_by_band(
    kernel: KernelBuilder,
    problem: Product,
    blocking: Blocking,
    batch: Size,
    number: Size,
    band: tuple[Size, Size],
    panels: Array,
    prefetch: Callable[[Size], tuple[Array, Size]] | None = None,
) -> None:
    b, tile = kernel.b, blocking.tile
    first, height = blocking.tiles.run(b, number)
    rows = problem.tile_rows(tile, batch, first)
    sums = b.allocate(tile.dtype, tile.rows * tile.width, "sums")
    with b.loop(band[1], "panel") as panel:
        terms = Terms(rows, problem.depth, panels.shifted(panel * blocking.panel_size), 0, problem.segments)
        heights, ahead = blocking.tiles.lengths(tile.rows), prefetch(panel) if prefetch else None
        multiply(b, tile, height, heights, terms, lambda row: sums.shifted(row * tile.width), prefetch=ahead)
        finish_tile(kernel, problem, tile, batch, (first, height), band[0] + panel, sums)


def finish_tile(
    kernel: KernelBuilder,
    problem: Product,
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
