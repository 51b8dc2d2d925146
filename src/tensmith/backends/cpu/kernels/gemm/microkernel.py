"""The register tile at the heart of every matrix product and convolution.

A tile keeps `rows` by `vectors` sums in registers. Each step loads one row of a packed panel of the right
operand, and broadcasts one element from each row of the left operand, which is read where it lies.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensmith.backends.cpu.isa import isa_of
from tensmith.backends.cpu.kernels.builder import CACHE_LINE, CpuBuilder
from tensmith.base.dtypes import DType
from tensmith.base.target import Target
from tensmith.ir.expr.dots import BYTE_PAIRS, Dot
from tensmith.ir.expr.scalar import Const, Expr, equal, fma, shuffle
from tensmith.ir.expr.size import Size, ceil_div, estimate, maximum, minimum, round_up
from tensmith.ir.loop.builder import Array, Builder

MOST_ROWS = 8  # each row needs a general register for its address
MOST_VECTORS = 4
MOST_OFFERED = 4
RUN = 4  # steps that `short_sums` adds up in 16 bits
STREAMS = 4  # the CPU fetches several runs of memory at once faster than one, or than by prefetches
SUMS_IN_FLIGHT = 8  # two FMA units, with a latency of four cycles


@dataclass(frozen=True)
class Tile:
    dtype: DType
    rows: int
    vectors: int
    lanes: int
    dot: Dot | None = None  # with one, an element of an operand is a lane of narrow numbers
    by_lane: bool = False  # the CPU multiplies by a lane of a register, so rows are loaded as vectors
    streamed_rows: int = 0  # with no more rows than this, the time goes in reading each panel once

    @property
    def width(self) -> int:
        """Columns in a panel."""
        return self.vectors * self.lanes

    @property
    def unroll(self) -> int:
        """Steps in each trip of the innermost loop: enough to hide its overhead, and no more to compile."""
        return self.lanes if self.by_lane else 2 if self.rows * self.vectors > SUMS_IN_FLIGHT else 4

    @property
    def chunk(self) -> int:
        """Columns that an epilogue handles at once."""
        return self.lanes * (2 if self.vectors % 2 == 0 else 1)


def choose_tile(kernel: CpuBuilder, dtype: DType, rows: Size, columns: Size, dot: Dot | None = None) -> Tile:
    tiles = ranked_tiles(kernel.target, dtype, rows, columns, dot)
    return kernel.choices.among("tile", {f"{tile.rows}x{tile.width}": tile for tile in tiles})


def ranked_tiles(
    target: Target, dtype: DType, rows: Size, columns: Size, dot: Dot | None = None
) -> list[Tile]:
    """Tiles that fit in the registers, from the one that keeps the FMA units busiest on useful columns."""
    isa = isa_of(target)
    lanes, by_lane = isa.lanes(dtype), isa.multiplies_by_lane and dtype.itemsize == 4
    if dot is not None:
        instruction = isa.dot_instruction(dot)
        spare = 1 if instruction is not None and instruction.accumulates else 3
    else:
        spare = 1 if isa.has_fma and dtype.is_float else 5  # the broadcast, and any unfused products

    def tallest(vectors: int) -> Tile:
        free = target.vector_registers - vectors
        fitting = (free - 2) // (vectors + 1) if by_lane else (free - spare) // vectors
        if dot is BYTE_PAIRS:  # its sums need no constant, but a whole run of weights must fit too
            fitting = (free - 2) // vectors if (RUN + 1) * vectors + spare <= target.vector_registers else 1
        return Tile(dtype, max(min(fitting, MOST_ROWS, estimate(rows)), 1), vectors, lanes, dot, by_lane)

    def speed(tile: Tile) -> tuple[float, int, int]:
        sums, wanted = tile.rows * tile.vectors, max(estimate(columns, 960), 1)
        busy = sums / max(sums, 1.25 * (tile.rows + tile.vectors), 1.25 * SUMS_IN_FLIGHT)
        return round(busy * wanted / estimate(round_up(wanted, tile.width)), 2), sums, tile.rows

    tiles = list(map(tallest, range(1, MOST_VECTORS + 1)))
    tiles += [replace(tile, rows=tile.rows - 1) for tile in tiles if tile.rows > 1]
    return sorted(tiles, key=speed, reverse=True)[:MOST_OFFERED]


@dataclass(frozen=True)
class EvenSplit:
    """`total` items in `count` runs whose lengths differ by one at most, so that no tile is nearly empty."""

    total: Size
    count: Size

    @property
    def longest(self) -> Size:
        return ceil_div(self.total, self.count)

    def run(self, b: Builder, number: Size) -> tuple[Size, Size]:
        """The first item of a run, and its length."""
        short, longer = self.total // self.count, self.total % self.count
        first = number * short + minimum(number, longer)
        length = short + maximum(minimum(longer - number, 1), 0)
        return b.index(first, "first"), b.index(length, "length")

    def span(self, b: Builder, number: Size, count: Size) -> tuple[Size, Size]:
        """The first item of `count` runs from run `number`, and their total length."""
        first = self.run(b, number)[0]
        return first, b.index(self.run(b, number + count)[0] - first, "length")

    def lengths(self, most: int) -> Sequence[int]:
        """Every length that a run can have, longest first."""
        if isinstance(self.total, int) and isinstance(self.count, int):
            return sorted({self.total // self.count, -(-self.total // self.count)}, reverse=True)
        return range(most, 0, -1)


def split_evenly(total: Size, most: Size) -> EvenSplit:
    return EvenSplit(total, ceil_div(total, most))


def prefetch_pace(tile: Tile, elements: Size, prefetches: Size) -> Size:
    """How far apart so many prefetches must be to cover `elements`, but never so far as to skip a line."""
    return minimum(ceil_div(elements, maximum(prefetches, 1)), CACHE_LINE // tile.dtype.itemsize)


@dataclass(frozen=True)
class Terms:
    """What a tile sums: `depth` consecutive elements of each row, in each of some segments."""

    row: Callable[[Size, int], Array]  # from a segment and a row of the tile
    depth: Size
    panel: Array  # `[segment, depth, tile.width]`
    segments: Size = 1


def by_height(b: Builder, height: Size, heights: Sequence[int], emit: Callable[[int], None]) -> None:
    """Emit code for each of `heights`, and run the one for `height`."""
    if len(heights) == 1:
        emit(heights[0])
        return
    with b.if_(equal(height, heights[0])):
        emit(heights[0])
    with b.else_():
        by_height(b, height, heights[1:], emit)


def multiply(
    b: Builder,
    tile: Tile,
    height: Size,
    heights: Sequence[int],
    terms: Terms,
    sums: Callable[[int], Array],
    resume: Expr | None = None,
    prefetch: tuple[Array, Size] | None = None,
) -> None:
    """Write a tile of `height` rows, which is one of `heights`, to the arrays `sums(row)`.

    Where `resume` holds, add to what they hold. `prefetch` is where to start fetching, and how many
    elements to move on for every trip of the loop.
    """
    by_height(b, height, heights, lambda fixed: _multiply(b, tile, fixed, terms, sums, resume, prefetch))


def _multiply(
    b: Builder,
    tile: Tile,
    height: int,
    terms: Terms,
    sums: Callable[[int], Array],
    resume: Expr | None,
    prefetch: tuple[Array, Size] | None,
) -> None:
    places = [(row, vector * tile.lanes) for row in range(height) for vector in range(tile.vectors)]
    totals = {place: b.cell(Const(0, tile.dtype, tile.lanes), "sum") for place in places}
    if resume is not None:
        with b.if_(resume):
            for (row, column), total in totals.items():
                total.value = sums(row).load(column, tile.lanes)
    ahead = None if prefetch is None else b.cell(prefetch[0].base, "ahead")

    with b.loop(terms.segments, "segment") as segment:
        rows = [terms.row(segment, row).view(tile.dtype) for row in range(height)]
        panel = terms.panel.shifted(segment * terms.depth * tile.width)

        def steps(first: Size, count: int) -> None:
            runs = [row.load(first, count) for row in rows] if tile.by_lane and count > 1 else None
            running = {place: total.value for place, total in totals.items()}
            for offset in range(count):
                k = first + offset
                right = {
                    at: panel.load(k * tile.width + at, tile.lanes) for at in range(0, tile.width, tile.lanes)
                }
                for row, elements in enumerate(rows):
                    left = elements[k] if runs is None else shuffle([offset] * tile.lanes, runs[row])
                    for column, vector in right.items():
                        running[row, column] = b.let((tile.dot or fma)(left, vector, running[row, column]))
            for place, total in totals.items():
                total.value = running[place]

        streams = height <= tile.streamed_rows
        unroll = STREAMS if streams else tile.unroll
        with b.loop(terms.depth // unroll, "k", hot=True) as k:
            if streams:
                for stream in range(STREAMS):
                    steps(stream * (terms.depth // STREAMS) + k, 1)
            else:
                if ahead is not None and prefetch is not None:
                    b.prefetch(ahead.value, 2)
                    ahead.value = b.array(ahead.value, tile.dtype).address(prefetch[1])
                steps(k * unroll, unroll)
        with b.loop(terms.depth, "k", begin=terms.depth // unroll * unroll) as k:
            steps(k, 1)

    for (row, column), total in totals.items():
        sums(row).store(column, total.value)
