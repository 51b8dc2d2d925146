"""A warp's two products: its queries by its keys, and its weights by their values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensmith.backends.cuda.gpus import WARP
from tensmith.backends.cuda.kernels.attention.tiling import ROW_LANES, UNROLLED_DEPTH, Tiling
from tensmith.backends.cuda.kernels.tensor_cores import MMA_K, MMA_N, SwizzledTile, mma, pack_pair
from tensmith.base.dtypes import float32
from tensmith.ir.expr.scalar import Const, Expr, fma, shuffle, vector
from tensmith.ir.expr.size import Size
from tensmith.ir.loop.builder import Array, Builder, Cell

Fragment: TypeAlias = Sequence[Sequence[Expr]]  # a thread's numbers, by its `rows` and then its `keys`

_CHUNK = 4  # floats in one load
_CHUNKS_AT_ONCE = 2


class Products(ABC):
    """`lanes` neighbours share each row. `rows` and `keys` are this thread's, in the block's tile."""

    lanes: int
    rows: list[Size]
    keys: list[Size]
    _columns: list[Size]  # of the sums, in runs of `_run` neighbours
    _run: int

    def __init__(self, b: Builder, tiling: Tiling, thread: Size, memory: Array) -> None:
        self._b, self._tiling, self._lane, self._warp = b, tiling, thread % WARP, thread // WARP
        self._top = self._warp % tiling.row_warps * tiling.warp_rows
        self.part = self._warp // tiling.row_warps  # which share of the keys is this warp's
        self._first = self.part * tiling.warp_keys
        tiles, memory = [], memory.view(tiling.dtype)
        for shape in (tiling.rows, tiling.depth), (tiling.keys, tiling.depth), (tiling.keys, tiling.width):
            tiles.append(SwizzledTile(memory, *shape))
            memory = memory.shifted(shape[0] * shape[1])
        (self.q, self.k, self.v), self._spare = tiles, memory
        self._arrange()
        self._sums = self._zeros(len(self._columns))

    @abstractmethod
    def _arrange(self) -> None:
        """Set this thread's rows, keys and columns."""

    @abstractmethod
    def score(self) -> Fragment: ...

    @abstractmethod
    def weigh(self, weights: Fragment, shrink: Sequence[Expr]) -> Callable[[], None]:
        """Give what, after a barrier, scales each row's sums by `shrink` and adds the weighted values."""

    def store_sums(self, place: int, state: Array) -> None:
        """Those of one of this thread's rows."""
        for first in range(0, len(self._columns), self._run):
            run = self._sums[place][first : first + self._run]
            state.store(self._columns[first], vector([cell.value for cell in run]))

    def _zeros(self, count: int) -> list[list[Cell]]:
        return [[self._b.cell(Const(0, float32), "sum") for _ in range(count)] for _ in self.rows]


class TensorCores(Products):
    """The scores come out of `mma` just where the next `mma` wants its left operand."""

    lanes, _run = 4, 2

    def _arrange(self) -> None:
        def pairs(count: int) -> list[Size]:
            return [first + self._lane % 4 * 2 + at for first in range(0, count, MMA_N) for at in (0, 1)]

        self.rows = [self._top + self._lane // 4 + half for half in (0, 8)]
        self.keys = [self._first + key for key in pairs(self._tiling.warp_keys)]
        self._columns = pairs(self._tiling.width)

    def score(self) -> Fragment:
        depth, scores = self._tiling.depth, self._zeros(len(self.keys))
        unrolled = depth if depth <= UNROLLED_DEPTH else UNROLLED_DEPTH // 2
        with self._b.loop(depth // unrolled, "trip") as trip:
            for term in (trip * unrolled + step for step in range(0, unrolled, MMA_K)):
                left = self.q.load_left(self._top, term, self._lane)
                for square, key in enumerate(range(0, self._tiling.warp_keys, 2 * MMA_N)):
                    self._multiply(
                        left, self.k.load_right(self._first + key, term, self._lane), scores, square
                    )
        return [[cell.value for cell in row] for row in scores]

    def weigh(self, weights: Fragment, shrink: Sequence[Expr]) -> Callable[[], None]:
        tiling = self._tiling
        pairs = (row[at : at + 2] for at in range(0, len(self.keys), 2) for row in weights)
        words = [self._b.let(pack_pair(first, second, tiling.dtype)) for first, second in pairs]

        def add() -> None:
            for row, factor in zip(self._sums, shrink):
                for cell in row:
                    cell.value *= factor
            for step, key in enumerate(range(0, tiling.warp_keys, MMA_K)):
                for square, column in enumerate(range(0, tiling.width, 2 * MMA_N)):
                    right = self.v.load_right(self._first + key, column, self._lane, transposed=True)
                    self._multiply(words[4 * step : 4 * step + 4], right, self._sums, square)

        return add

    def _multiply(
        self, left: Sequence[Expr], right: Sequence[Expr], sums: list[list[Cell]], square: int
    ) -> None:
        for half in 0, 2:
            cells = [row[4 * square + half + at] for row in sums for at in (0, 1)]
            old = [cell.value for cell in cells]
            for cell, new in zip(cells, mma(self._b, self._tiling.dtype, left, right[half : half + 2], old)):
                cell.value = new


class RegisterTiles(Products):
    """Exact float32. The eight lanes that load together read one chunk of a row, or one each of eight."""

    lanes, _run = ROW_LANES, _CHUNK

    def _arrange(self) -> None:
        tiling, down, across = self._tiling, self._lane // ROW_LANES, self._lane % ROW_LANES
        self.rows = [self._top + row + down for row in range(0, tiling.warp_rows, WARP // ROW_LANES)]
        self.keys = [self._first + key + across for key in range(0, tiling.warp_keys, ROW_LANES)]
        chunks = range(0, tiling.width, _CHUNK * ROW_LANES)
        self._columns = [first + across * _CHUNK + at for first in chunks for at in range(_CHUNK)]

    def score(self) -> Fragment:
        scores, unrolled = self._zeros(len(self.keys)), _CHUNK * _CHUNKS_AT_ONCE
        with self._b.loop(self._tiling.depth // unrolled, "trip") as trip:
            terms = [trip * unrolled + step for step in range(0, unrolled, _CHUNK)]
            left = [_floats([self.q.at(row, term) for term in terms]) for row in self.rows]
            right = [_floats([self.k.at(key, term) for term in terms]) for key in self.keys]
            _multiply(left, right, scores)
        return [[cell.value for cell in row] for row in scores]

    def weigh(self, weights: Fragment, shrink: Sequence[Expr]) -> Callable[[], None]:
        tiling, unrolled = self._tiling, _CHUNK * _CHUNKS_AT_ONCE
        lines = [
            self._spare.shifted((self.part * tiling.rows + row) * tiling.weight_pitch) for row in self.rows
        ]
        for line, row in zip(lines, weights):
            for key, weight in zip(self.keys, row):
                line[key - self._first] = weight

        def add() -> None:
            # Each tile is summed apart, so that a long row's rounding errors do not pile up.
            for start in range(0, len(self._columns), unrolled):
                chunks = self._columns[start : start + unrolled : _CHUNK]
                sums = self._zeros(len(chunks) * _CHUNK)
                with self._b.loop(tiling.warp_keys // ROW_LANES, "trip") as trip:
                    keys = [trip * ROW_LANES + step for step in range(ROW_LANES)]
                    left = [_floats([line.shifted(key) for key in keys[::_CHUNK]]) for line in lines]
                    right = [_floats([self.v.at(self._first + key, at) for at in chunks]) for key in keys]
                    _multiply(left, list(zip(*right)), sums)
                for totals, row, factor in zip(self._sums, sums, shrink):
                    for total, cell in zip(totals[start:], row):
                        total.value = fma(total.value, factor, cell.value)

        return add


def _floats(chunks: Sequence[Array]) -> list[Expr]:
    loaded = [chunk.load(0, _CHUNK) for chunk in chunks]
    return [shuffle([lane], each) for each in loaded for lane in range(_CHUNK)]


def _multiply(left: Fragment, right: Fragment, sums: list[list[Cell]]) -> None:
    """Add `left @ right.T`."""
    for row, cells in zip(left, sums):
        for column, cell in zip(right, cells):
            total = cell.value
            for x, y in zip(row, column):
                total = fma(x, y, total)
            cell.value = total
