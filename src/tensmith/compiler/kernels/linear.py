"""The template for products with a weight that stays narrow in memory.

A task is one block of rows by one panel of the weight. A lone row is bound by memory, so it decodes the panel
in registers as that streams by. More rows share the decoding: a slab of the panel is expanded into scratch,
every tile of rows meets it, and meanwhile the next slab is prefetched.
"""

from tensmith.base.dtypes import float32, int32
from tensmith.compiler.kernels.contraction import finish_tile
from tensmith.compiler.kernels.kernel import KernelBuilder
from tensmith.compiler.kernels.linear_sums import BlockSums, FloatSums, Sums
from tensmith.compiler.kernels.stored import Panel, layouts_of
from tensmith.compiler.kernels.tile import split_evenly
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import less
from tensmith.ir.expr.size import Size, at_most, ceil_div, maximum, product
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Array

SLAB_SHARE = 4  # an expanded slab takes this fraction of L2 at most
BLOCK_TILES = 24  # enough to pay for expanding a slab


def linear_kernel(kernel: KernelBuilder) -> None:
    assert kernel.group.product is not None
    _Linear(kernel, kernel.group.product).emit()


class _Linear:
    def __init__(self, kernel: KernelBuilder, node: Node) -> None:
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
        with kernel.task_loop(product(shape)) as task:
            block, number = unflatten(task, shape)
            panel = Panel(kernel, self.node, number)
            first_tile, tile_count = self.blocks.run(b, block)
            if self.rows == 1:
                self.sums.stream(panel, self._row(0), self.held)
            elif at_most(2, self.rows):
                self._expand_and_multiply(panel, first_tile, tile_count)
            else:
                with b.if_(less(self.rows, 2)):
                    self.sums.stream(panel, self._row(0), self.held)
                with b.else_():
                    self._expand_and_multiply(panel, first_tile, tile_count)
            rows = self.tiles.span(b, first_tile, tile_count)
            finish_tile(kernel, self, self.tile, 0, rows, number, self.held)

    def _row(self, row: Size) -> Array:
        return self.sums.row(unflatten(self.b.index(row, "row", self.rows), self.node.shape[:-1]))

    def _expand_and_multiply(self, panel: Panel, first_tile: Size, tile_count: Size) -> None:
        b, tile, sums = self.b, self.tile, self.sums
        fitting = self.kernel.target.l2_bytes // SLAB_SHARE // (4 * sums.expanded_size)
        slabs = split_evenly(sums.steps, maximum(fitting, 1))
        expanded = self.kernel.scratch(float32, slabs.longest * sums.expanded_size)
        top = self.tiles.run(b, first_tile)[0]
        with b.loop(slabs.count, "slab") as slab:
            start, length = slabs.run(b, slab)
            with b.loop(length, "step") as step:
                sums.expand(panel, start + step, expanded.shifted(step * sums.expanded_size))
            following, runs = (each * sums.turns // panel.layout.run for each in (start + length, length))
            share = b.index(ceil_div(runs, maximum(tile_count, 1)), "share")
            with b.loop(tile_count, "tile") as turn:
                first, height = self.tiles.run(b, first_tile + turn)
                panel.prefetch_beyond(following + turn * share, share)
                sums.multiply(
                    [self._row(first + row) for row in range(tile.rows)],
                    (height, self.tiles.lengths(tile.rows)),
                    (start, length),
                    expanded,
                    self.held.shifted((first - top) * tile.width),
                    less(0, slab),
                )
