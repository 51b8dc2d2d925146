"""Exact products of bytes on a CPU whose only byte multiply gives 16-bit sums, as x86 without VNNI has.

Widening each result would take as long as the multiply. So a *run* of four steps is summed in 16 bits, and
widened once. That is exact if no part of the sum can pass 32767, which Cauchy and Schwarz settle: it is at
most the norm of the left bytes times that of the positive weights, or of the negative ones. A panel holds
the largest left norm that each of its runs can bear, and a tile's norms are measured as its rows are copied.
The runs that fail, a few in a hundred after a ReLU, go four bits at a time, which always fits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.dtypes import int16, int32, uint8
from tensmith.compiler.kernels.kernel import CACHE_LINE, KernelBuilder
from tensmith.compiler.kernels.panels import Panels
from tensmith.compiler.kernels.products import Product, Rows
from tensmith.compiler.kernels.tile import RUN, Tile
from tensmith.ir.expr.dots import BYTE_PAIRS, INT16_PAIRS
from tensmith.ir.expr.scalar import Const, Expr, equal, larger, less, select, shuffle
from tensmith.ir.expr.size import Size, variable
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import Lanes, vector_loop

LINE = CACHE_LINE // int32.itemsize
NORM_SHIFT = 3  # squared norms are held in eighths, so that a run's fits in 16 bits
EACH_BYTE, EACH_HALF = 0x0101_0101, 0x0001_0001


@dataclass(frozen=True)
class BoundedPanels:
    """Pads each panel to whole runs, and follows it with the largest squared norm that each run can bear."""

    panels: Panels

    @property
    def runs(self) -> int:
        return -(-self.panels.depth // RUN)

    @property
    def limits_start(self) -> int:
        return self.runs * RUN * self.panels.width

    @property
    def size(self) -> int:
        """Lanes in a panel."""
        return self.limits_start + -(-self.runs // LINE) * LINE

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.panels.shape[:3], self.size, BYTE_PAIRS.length

    def __call__(self, weight: NDArray[Any]) -> NDArray[Any]:
        packed = np.zeros(self.shape, weight.dtype)
        panels = packed.reshape(-1, self.size * BYTE_PAIRS.length)
        for panel, source in zip(panels, self.panels(weight).reshape(len(panels), -1)):
            panel[: source.size] = source
            runs = panel[: self.limits_start * BYTE_PAIRS.length].reshape(self.runs, RUN, -1)
            squares = np.maximum(_squared_norms(runs.clip(0, None)), _squared_norms(runs.clip(None, 0)))
            limits = int16.limits[1] ** 2 // np.maximum(squares, 1) >> NORM_SHIFT
            panel.view(np.int32)[self.limits_start :][: self.runs] = limits
        return packed


def _squared_norms(runs: NDArray[Any]) -> NDArray[Any]:
    """For each run, the largest among the sets of weights that meet in a 16-bit sum."""
    squares = np.square(runs, dtype=np.int16).sum(1, dtype=np.int32)
    return np.asarray((squares[:, ::2] + squares[:, 1::2]).max(1))


class ShortSums:
    """A copy of one tile's rows, and its products with panels. `tallest` is the commonest height."""

    def __init__(self, kernel: KernelBuilder, problem: Product, tile: Tile, tallest: int) -> None:
        self.b, self.tile, self.tallest = kernel.b, tile, tallest
        self.segments, self.depth = static_shape((problem.segments, problem.depth))
        self.packing = BoundedPanels(problem.weight_panels(tile, 0)[0])
        self.groups = -(-self.packing.runs // tile.lanes)  # of runs whose norms share a vector
        measured = self.groups * tile.lanes * RUN
        self.pitch = -(-measured // (2 * LINE)) * 2 * LINE + LINE  # an odd line spreads rows over cache sets
        self.rows = kernel.scratch(int32, tallest * self.pitch)
        self.norms = kernel.scratch(int32, self.groups * tile.lanes)
        first = self.segments * self.depth // tile.lanes
        with self.b.loop(tallest, "row") as row, self.b.loop(self.groups * RUN, "v", begin=first) as vector:
            self.rows.store(row * self.pitch + vector * tile.lanes, Const(0, int32, tile.lanes))

    def take(self, rows: Rows, height: Size) -> None:
        """Copy and measure a tile. Spare rows repeat the first."""
        b, k = self.b, variable("k", self.depth)
        with b.loop(self.segments, "segment") as segment:
            starts = [rows(segment, row).base for row in range(self.tallest)]
            sources = [
                b.array(select(less(row, height), start, starts[0]), int32)
                for row, start in enumerate(starts)
            ]

            def copy(lanes: Lanes) -> None:
                for row, source in enumerate(sources):
                    lanes.store(self.rows, row * self.pitch + segment * self.depth + k, lanes.load(source, k))

            vector_loop(b, k, self.depth, self.tile.lanes, copy)
        with b.loop(self.groups, "group") as group:
            self.norms.store(group * self.tile.lanes, self._measure(group))

    def _measure(self, group: Size) -> Expr:
        """Bounds on the squared norms of a vector of runs, from each column's largest byte in any row."""
        lanes, sums = self.tile.lanes, []
        largest = self.b.allocate(int32, lanes, "largest")
        for vector in range(RUN):
            column = self.rows.shifted((group * RUN + vector) * lanes)
            rows = (column.shifted(row * self.pitch).view(uint8) for row in range(self.tallest))
            largest.view(uint8).store(0, reduce(larger, (row.load(0, 4 * lanes) for row in rows)))
            word = largest.load(0, lanes)
            eighths = (word >> NORM_SHIFT & (255 >> NORM_SHIFT) * EACH_BYTE) + EACH_BYTE  # rounded up
            sums.append(self.b.let(BYTE_PAIRS(word, eighths, Const(0, int32))))
        even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        while len(sums) > 1:
            sums = [shuffle(even, *pair) + shuffle(odd, *pair) for pair in zip(sums[::2], sums[1::2])]
        return larger(sums[0] & 0xFFFF, sums[0] >> 16 & 0xFFFF)

    def multiply(self, height: Size, panel: Array, sums: Array, prefetch: tuple[Array, Size] | None) -> None:
        """Write the tile's product with `panel` to `sums`. `prefetch` moves on with each run."""
        b, tile = self.b, self.tile
        for at in range(0, self.tallest * tile.width, tile.lanes):
            sums.store(at, Const(0, int32, tile.lanes))
        nibbles = b.allocate(int32, 2 * self.tallest * RUN, "nibbles")
        with b.loop(self.packing.runs, "run") as run:
            if prefetch is not None:
                b.prefetch(prefetch[0].address(run * prefetch[1]), 2)
            left, right = self.rows.shifted(run * RUN), panel.shifted(run * RUN * tile.width)
            weights = [right.load(at, tile.lanes) for at in range(0, RUN * tile.width, tile.lanes)]

            def whole(row: Size) -> None:
                self._add(sums.shifted(row * tile.width), weights, {1: left.shifted(row * self.pitch)})

            with b.if_(self.norms[run] <= panel[self.packing.limits_start + run]):
                self._each_row(height, whole)
            with b.else_():
                for at in range(self.tallest):
                    words = left.load(at * self.pitch, RUN)
                    nibbles.store(2 * at * RUN, words & 15 * EACH_BYTE)
                    nibbles.store((2 * at + 1) * RUN, words >> 4 & 15 * EACH_BYTE)
                with b.loop(height, "row") as row:
                    low = nibbles.shifted(2 * row * RUN)
                    self._add(sums.shifted(row * tile.width), weights, {1: low, 16: low.shifted(RUN)})

    def _each_row(self, height: Size, body: Callable[[Size], None]) -> None:
        with self.b.if_(equal(height, self.tallest)):
            for row in range(self.tallest):
                body(row)
        with self.b.else_(), self.b.loop(height, "row") as number:
            body(number)

    def _add(self, sums: Array, weights: Sequence[Expr], parts: dict[int, Array]) -> None:
        """Add one run of one row, which is the sum of `parts` times their keys."""
        b, tile = self.b, self.tile
        totals = [sums.load(vector * tile.lanes, tile.lanes) for vector in range(tile.vectors)]
        for factor, words in parts.items():
            halves: list[Expr] = [Const(0, int32)] * tile.vectors
            for step in range(RUN):
                word, right = words[step], weights[step * tile.vectors :]
                halves = [b.let(BYTE_PAIRS(word, vector, half)) for vector, half in zip(right, halves)]
            both = Const(factor * EACH_HALF, int32)
            totals = [b.let(INT16_PAIRS(half, both, total)) for half, total in zip(halves, totals)]
        for vector, total in enumerate(totals):
            sums.store(vector * tile.lanes, total)
