"""Attention's two products for a tile of rows and a block of keys: packed for many rows, streamed for few.

Scores are indexed by key, and have room before and after the keys that are asked for.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from tensmith.backends.cpu.kernels.attention.mask_bounds import Span
from tensmith.backends.cpu.kernels.attention.operands import Operands, padded
from tensmith.backends.cpu.kernels.even_split import EvenSplit, split_evenly
from tensmith.backends.cpu.kernels.gemm.microkernel import MicroPanels, Rows, choose_tile, microkernel
from tensmith.backends.cpu.kernels.gemm.packing import pack_panel
from tensmith.base.dtypes import boolean
from tensmith.ir.expr.dots import Dot
from tensmith.ir.expr.scalar import Const, Expr, expr, fma, shuffle, splat
from tensmith.ir.expr.size import Size, ceil_div, estimate, minimum, round_up, variable
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import Lanes, across_lanes, vector_loop

MOST_STREAMED_ROWS = 4
MOST_PACKED_KEYS = 512
BLOCK_SHARE = 4  # a block takes this fraction of L2, which also holds the next block and the rows


class Products(ABC):
    height: int  # the most rows in a tile
    block: int  # keys that are taken together
    granule: int  # a row's sums are padded to a multiple of this
    tiles: EvenSplit

    def __init__(self, operands: Operands) -> None:
        self.operands, self.kernel, self.b = operands, operands.kernel, operands.kernel.b

    @abstractmethod
    def origin(self, span: Span) -> Size:
        """Where the first block that covers `span` starts."""

    def take_query(self, line: Array) -> None:
        """Put a query, which is padded with zeros, in the form that `score` reads."""

    def prepare(self, group: Size, start: Size, span: Span) -> None:
        """Get ready for the keys in `span`, which are in the block that begins at `start`."""

    def prefetch(self, group: Size, span: Span, nth: Size, shares: Size) -> None:
        """Do the `nth` of some shares of prefetching the keys that will be prepared next."""

    @abstractmethod
    def score(self, group: Size, start: Size, span: Span, height: Size, queries: Rows, scores: Rows) -> None:
        """Write each query's product with each key."""

    @abstractmethod
    def add(self, group: Size, start: Size, span: Span, height: Size, weights: Rows, sums: Rows) -> None:
        """Add the weighted values to each row's sums."""


class Packed(Products):
    """A block's keys and values are packed into panels that stay in L2, for GEMM's microkernel."""

    dot: Dot | None = None

    def __init__(self, operands: Operands, fewest_rows: int) -> None:
        super().__init__(operands)
        kernel, dtype = self.kernel, self.dot.total if self.dot else operands.dtype
        self._tile = tile = choose_tile(kernel, dtype, operands.rows, operands.width, self.dot)
        self.height, self.granule, self.tiles = tile.rows, tile.width, split_evenly(operands.rows, tile.rows)
        shortest = min(rows // -(-rows // tile.rows) for rows in range(fewest_rows, fewest_rows + tile.rows))
        self._heights = [height for height in self.tiles.lengths(tile.rows) if height >= shortest]
        key_bytes = (
            max(estimate(operands.depth + operands.width), 1)
            * (self.dot.right if self.dot else dtype).itemsize
        )
        fitting = max(min(kernel.target.l2_bytes // BLOCK_SHARE // key_bytes, MOST_PACKED_KEYS), 1)
        wanted = kernel.choices.number("block keys", fitting, -(-fitting // 2), 2 * fitting)
        if isinstance(operands.keys, int):
            wanted = estimate(split_evenly(operands.keys, wanted).longest)
        self.block = estimate(round_up(wanted, tile.width))
        self._allocate()

    def _allocate(self) -> None:
        kernel, operands = self.kernel, self.operands
        self._keys = kernel.scratch(operands.dtype, self.block * operands.depth)
        self._values = kernel.scratch(operands.dtype, self.block * round_up(operands.width, self._tile.width))

    def origin(self, span: Span) -> Size:
        return span.first // self.block * self.block

    def prepare(self, group: Size, start: Size, span: Span) -> None:
        b, tile, operands = self.b, self._tile, self.operands
        keys, values = (each.right_matrix(group * operands.group_size) for each in (operands.qk, operands.pv))
        panels = ceil_div(operands.keys, tile.width)
        with b.loop(
            ceil_div(span.end, tile.width), "panel", begin=span.first // tile.width, within=panels
        ) as number:
            pack_panel(self.kernel, tile, keys, number, self._key_panel(start, number))
        with b.loop(ceil_div(operands.width, tile.width), "panel") as number:
            panel = self._value_panel(start, number)
            pack_panel(self.kernel, tile, values, number, panel, (span.first, span.end))

    def prefetch(self, group: Size, span: Span, nth: Size, shares: Size) -> None:
        b, operands = self.b, self.operands
        share = b.index(ceil_div(self.block, shares), "share")
        first = b.index(span.first + nth * share, "first")
        with b.loop(minimum(first + share, span.end), "key", begin=first, within=operands.keys) as key:
            for problem, count in ((operands.qk, operands.depth), (operands.pv, operands.width)):
                if operands.lies_by_key(problem):
                    operands.prefetch(problem, group, key, 0, estimate(count), level=2)

    def score(self, group: Size, start: Size, span: Span, height: Size, queries: Rows, scores: Rows) -> None:
        tile, width = self._tile, self._tile.width
        with self.b.loop(ceil_div(span.end, width), "panel", begin=span.first // width) as number:
            panels = MicroPanels(
                lambda _, row: queries[row], self.operands.depth, self._key_panel(start, number)
            )
            corner = Rows(scores.first.shifted(number * width), scores.pitch)
            microkernel(self.b, tile, height, self._heights, panels, corner)

    def add(self, group: Size, start: Size, span: Span, height: Size, weights: Rows, sums: Rows) -> None:
        tile, width = self._tile.over(self.operands.keys), self._tile.width
        left = Rows(weights.first.shifted(span.first), weights.pitch)
        count, always = self.b.index(span.count, "count"), Const(True, boolean)
        with self.b.loop(ceil_div(self.operands.width, width), "panel") as number:
            panel = self._value_panel(start, number).shifted(span.first * width)
            panels = MicroPanels(lambda _, row: left[row], count, panel)
            corner = Rows(sums.first.shifted(number * width), sums.pitch)
            microkernel(self.b, tile, height, self._heights, panels, corner, resume=always)

    def _key_panel(self, start: Size, number: Size) -> Array:
        return self._keys.shifted((number * self._tile.width - start) * self.operands.depth)

    def _value_panel(self, start: Size, number: Size) -> Array:
        """Indexed by key, as if it began with the first."""
        return self._values.shifted((number * self.block - start) * self._tile.width)


class Streamed(Products):
    """Keys and values are read where they lie, with vectors along each, and a tile's rows share each load.

    Blocks are short, and each product prefetches for the other, so that memory is never idle.
    """

    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        rows = operands.rows if isinstance(operands.rows, int) else operands.group_size
        self.height = estimate(split_evenly(rows, MOST_STREAMED_ROWS).longest)
        self.tiles = split_evenly(operands.rows, self.height)
        # Each row has a power of two of sums, and a register for its own operand.
        fitting = (self.kernel.target.vector_registers - 1) // self.height - 1
        sums = min(1 << fitting.bit_length() - 1, 8)
        self._keys = min(sums, operands.lanes)
        vectors = estimate(ceil_div(operands.width, operands.lanes))
        self.granule = operands.lanes * min(sums, max(math.gcd(vectors, sums), 2))
        self.block = self.kernel.choices.number("streamed keys", 32, 64, 128)

    def origin(self, span: Span) -> Size:
        return span.first

    def score(self, group: Size, start: Size, span: Span, height: Size, queries: Rows, scores: Rows) -> None:
        b, operands = self.b, self.operands
        k, zero = variable("k", operands.depth), Const(0, operands.dtype, operands.lanes)
        with b.loop(ceil_div(span.count, self._keys), "keys") as number:
            first = b.index(span.first + number * self._keys, "first")
            keys = [
                b.index(minimum(first + at, span.end - 1), "key", operands.keys) for at in range(self._keys)
            ]
            for key in keys:
                operands.prefetch(operands.pv, group, key, 0, estimate(operands.width))
            sums = [[b.cell(zero, "sum") for _ in keys] for _ in range(self.height)]

            def step(lanes: Lanes) -> None:
                lefts = [queries[row].load(lanes.start, lanes.width) for row in range(self.height)]
                for at, key in enumerate(keys):
                    right = b.let(padded(operands.key(group, key, k, lanes), lanes))
                    for left, totals in zip(lefts, sums):
                        totals[at].value = fma(left, right, totals[at].value)

            vector_loop(b, k, operands.depth, operands.lanes, step)
            for row, totals in enumerate(sums):
                scores[row].store(first, _sum_each([total.value for total in totals]))

    def add(self, group: Size, start: Size, span: Span, height: Size, weights: Rows, sums: Rows) -> None:
        b, operands = self.b, self.operands
        column = variable("column", operands.width)

        def step(lanes: Lanes) -> None:
            # One register at a time, or LLVM loads them all first, and spills.
            starts = range(0, lanes.width, operands.lanes)
            pieces = [replace(lanes.moved(at), width=operands.lanes) for at in starts]
            pieces = pieces if lanes.mask is None else [lanes]
            zero = Const(0, operands.dtype, pieces[0].width)
            totals = [[b.cell(zero, "sum") for _ in pieces] for _ in range(self.height)]
            with b.loop(span.end, "key", begin=span.first, within=operands.keys) as key:
                self._prefetch_keys(group, span, key, lanes)
                lefts = [b.let(splat(weights[row][key], zero.lanes)) for row in range(self.height)]
                for at, piece in enumerate(pieces):
                    right = b.let(padded(operands.value(group, key, column, piece), piece))
                    for left, own in zip(lefts, totals):
                        own[at].value = fma(left, right, own[at].value)
            for row, own in enumerate(totals):
                with b.if_(expr(row) < height):
                    for piece, total in zip(pieces, own):
                        sums[row].store(piece.start, sums[row].load(piece.start, piece.width) + total.value)

        vector_loop(b, column, operands.width, self.granule, step)

    def _prefetch_keys(self, group: Size, span: Span, key: Size, lanes: Lanes) -> None:
        """Go through the next block's keys in the order of memory, at the pace of the passes over values."""
        b, operands = self.b, self.operands
        done = b.index(lanes.start * span.count + (key - span.first) * lanes.width, "done")
        ahead = b.index(minimum(span.end + done // operands.width, operands.keys - 1), "key", operands.keys)
        operands.prefetch(operands.qk, group, ahead, done % operands.width, lanes.width)


def _sum_each(vectors: Sequence[Expr]) -> Expr:
    """The sum of each vector's lanes, as one vector. Near lanes are added first, which is cheaper."""
    if len(vectors) == 1:
        return across_lanes("sum", vectors[0])
    count, size, block = len(vectors), vectors[0].lanes, 1
    while len(vectors) > 1:
        own = [lane + size if lane & block else lane for lane in range(size)]
        other = [lane ^ block for lane in own]
        vectors = [shuffle(own, a, b) + shuffle(other, a, b) for a, b in zip(vectors[::2], vectors[1::2])]
        block *= 2
    (total,) = vectors
    while total.lanes > count:
        half = total.lanes // 2
        total = shuffle(range(half), total) + shuffle(range(half, 2 * half), total)
    return total
