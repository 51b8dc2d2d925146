"""The template for products with a weight that stays narrow in memory.

A task is one block of rows by one panel of the weight. A few rows are bound by memory, so they decode the
panel in registers as that streams by. More rows share the decoding: a slab of the panel is expanded into
scratch, every tile of rows meets it, and meanwhile the next slab is prefetched.
"""

from collections.abc import Callable
from functools import partial

from tensmith.backends.cpu.kernels.builder import CACHE_LINE, CpuBuilder
from tensmith.backends.cpu.kernels.even_split import split_evenly
from tensmith.backends.cpu.kernels.gemm.blocking import finish_tile
from tensmith.backends.cpu.kernels.quantised.microkernels import STREAM_SUMS, BlockSums, FloatSums, Sums
from tensmith.backends.cpu.kernels.quantised.packed_weights import Panel, layouts_of
from tensmith.base.dtypes import boolean, float32, int32, uint8
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import Const, less
from tensmith.ir.expr.size import Size, at_most, ceil_div, maximum, minimum, product
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Array

SLAB_SHARE = 4  # an expanded slab takes this fraction of L2 at most
BLOCK_TILES = 24  # enough to pay for expanding a slab


def linear_kernel(kernel: CpuBuilder) -> None:
    assert kernel.group.product is not None
    _Linear(kernel, kernel.group.product).emit()


class _Linear:
    def __init__(self, kernel: CpuBuilder, node: Node) -> None:
        self.kernel, self.b, self.node = kernel, kernel.b, node
        self.rows, self.columns = product(node.shape[:-1]), node.shape[-1]
        dot = node.attributes.get("dot")
        self.sums: Sums = (BlockSums if dot is not None and dot.total is int32 else FloatSums)(kernel, node)
        self.tile = tile = self.sums.tile
        self.tiles = split_evenly(self.rows, tile.rows)
        self.blocks = split_evenly(
            self.tiles.count, kernel.choices.number("block tiles", BLOCK_TILES, 48, 12)
        )
        self.held = kernel.scratch(float32, self.blocks.longest * tile.rows * tile.width)

    def result_index(self, batch: Size, row: Size, column: Size) -> Index:
        return (*unflatten(row, self.node.shape[:-1]), column)

    def emit(self) -> None:
        b, kernel = self.b, self.kernel
        shape = (self.blocks.count, layouts_of(self.node, kernel.target)[0].panels)
        started = b.cell(Const(False, boolean), "started")
        with kernel.task_loop(product(shape)) as task:
            block, number = unflatten(task, shape)
            panel = Panel(kernel, self.node, number)
            with b.if_(~started.value):
                self._warm_up(panel)
            started.value = Const(True, boolean)
            first_tile, tile_count = self.blocks.part(b, block)
            height = min(STREAM_SUMS, self.rows) if isinstance(self.rows, int) else STREAM_SUMS
            few = STREAM_SUMS * (1 if panel.coding else 2)  # floats are cheap enough to decode twice
            expand = partial(self._expand_and_multiply, panel, first_tile, tile_count)
            several = partial(self._by_rows, few, partial(self._stream, panel, height), expand)
            self._by_rows(1, partial(self._stream, panel, 1), several)
            rows = self.tiles.span(b, first_tile, tile_count)
            finish_tile(kernel, self, self.tile, 0, rows, number, self.held)

    def _warm_up(self, panel: Panel) -> None:
        """The first row may be in another core's cache. Met one by one, its misses would outlast a task."""
        panel.prefetch_start()
        row = self._row(0)
        with self.b.loop(ceil_div(self.sums.row_bytes, CACHE_LINE), "line") as line:
            self.b.prefetch(row.view(uint8).address(line * CACHE_LINE), 1)

    def _by_rows(self, most: int, within: Callable[[], None], beyond: Callable[[], None]) -> None:
        if at_most(self.rows, most):
            within()
        elif at_most(most + 1, self.rows):
            beyond()
        else:
            with self.b.if_(less(most, self.rows)):
                beyond()
            with self.b.else_():
                within()

    def _stream(self, panel: Panel, height: int) -> None:
        """Take `height` rows at a time. The last row stands in for any that are missing."""
        with self.b.loop(1 if height == 1 else ceil_div(self.rows, height), "pass") as number:
            rows = [minimum(number * height + row, self.rows - 1) for row in range(height)]
            sums = [self.held.shifted(row * self.tile.width) for row in rows]
            self.sums.stream(panel, [*map(self._row, rows)], sums)

    def _row(self, row: Size) -> Array:
        return self.sums.row(unflatten(self.b.index(row, "row", self.rows), self.node.shape[:-1]))

    def _expand_and_multiply(self, panel: Panel, first_tile: Size, tile_count: Size) -> None:
        b, tile, sums = self.b, self.tile, self.sums
        fitting = self.kernel.target.l2_bytes // SLAB_SHARE // (4 * sums.expanded_size)
        slabs = split_evenly(sums.steps, maximum(fitting, 1))
        expanded = self.kernel.scratch(float32, slabs.longest * sums.expanded_size)
        top = self.tiles.part(b, first_tile)[0]
        with b.loop(slabs.count, "slab") as slab:
            start, length = slabs.part(b, slab)
            with b.loop(length, "step") as step:
                sums.expand(panel, start + step, expanded.shifted(step * sums.expanded_size))
            following, runs = (each * sums.turns // panel.layout.run for each in (start + length, length))
            share = b.index(ceil_div(runs, maximum(tile_count, 1)), "share")
            with b.loop(tile_count, "tile") as turn:
                first, height = self.tiles.part(b, first_tile + turn)
                panel.prefetch_beyond(following + turn * share, share)
                sums.multiply(
                    [self._row(first + row) for row in range(tile.rows)],
                    (height, self.tiles.lengths(tile.rows)),
                    (start, length),
                    expanded,
                    self.held.shifted((first - top) * tile.width),
                    less(0, slab),
                )
