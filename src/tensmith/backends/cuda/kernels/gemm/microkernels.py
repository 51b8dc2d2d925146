"""One worker's share of a step: its sums stay in registers, and its operands come from shared memory."""

from abc import ABC, abstractmethod

from tensmith.backends.cuda.gpus import VECTOR_BYTES, WARP
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.operands import Matrix
from tensmith.backends.cuda.kernels.gemm.tiles import Plan
from tensmith.backends.cuda.kernels.tensor_cores import (
    BANKS_BYTES,
    MMA_K,
    MMA_M,
    MMA_N,
    SwizzledTile,
    mma,
    reinterpret,
)
from tensmith.base.dtypes import float32, int32
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, Expr, cast, fma, shuffle, vector
from tensmith.ir.expr.size import Size
from tensmith.ir.loop.builder import Cell

PAIRS_BYTES = 32  # a swizzle in chunks of this size suits a warp that takes 32 bytes of each of several rows


class Microkernel(ABC):
    sums: list[Cell]

    def __init__(self, kernel: GpuBuilder, plan: Plan) -> None:
        self._b, self._tile, self._problem = kernel.b, plan.tile, plan.problem

    @abstractmethod
    def chunk_bytes(self, matrix: Matrix) -> int:
        """The swizzle under which it reads an operand with no bank conflicts."""

    @abstractmethod
    def multiply(self, left: SwizzledTile, right: SwizzledTile) -> None: ...

    @abstractmethod
    def store(self, results: SwizzledTile) -> None:
        """Write the sums to their slice's stage of `results`."""


class WarpTile(Microkernel):
    """On tensor cores."""

    def __init__(self, kernel: GpuBuilder, plan: Plan) -> None:
        super().__init__(kernel, plan)
        tile, self._lane = plan.tile, kernel.thread % WARP
        self._slice, down, across = unflatten(kernel.thread // WARP, tile.grid)
        self._rows = [down * tile.part_rows + at for at in range(0, tile.part_rows, MMA_M)]
        self._columns = [across * tile.part_columns + at for at in range(0, tile.part_columns, MMA_N)]
        self.sums = [self._b.cell(Const(0, float32), "sum") for _ in range(tile.sums)]

    def chunk_bytes(self, matrix: Matrix) -> int:
        return VECTOR_BYTES if self._problem.staged_type(matrix).is_half else PAIRS_BYTES

    def multiply(self, left: SwizzledTile, right: SwizzledTile) -> None:
        tile, half, sums = self._tile, self._problem.half, [cell.value for cell in self.sums]
        assert half is not None
        for first in range(0, tile.depth, MMA_K * tile.slices):
            term = first + self._slice * MMA_K
            lefts = [self._left(left, row, term) for row in self._rows]
            rights = [word for column in self._columns[::2] for word in self._right(right, column, term)]
            for i, fragment in enumerate(lefts):
                for j in range(len(self._columns)):
                    at = 4 * (i * len(self._columns) + j)
                    sums[at : at + 4] = mma(
                        self._b, half, fragment, rights[2 * j : 2 * j + 2], sums[at : at + 4]
                    )
        for cell, total in zip(self.sums, sums):
            cell.value = total

    def store(self, results: SwizzledTile) -> None:
        results, sums = results.stage(self._slice), (cell.value for cell in self.sums)
        for row in self._rows:
            for column in self._columns:
                for down in (0, 8):
                    pair = vector([next(sums), next(sums)])
                    results.at(row + down + self._lane // 4, column + self._lane % 4 * 2).store(0, pair)

    def _left(self, tile: SwizzledTile, row: Size, term: Size) -> tuple[Expr, ...]:
        half, by_depth, lane = self._problem.half, self._problem.left.by_depth, self._lane
        if tile.memory.dtype is half:
            corner = (row, term) if by_depth else (term, row)
            return tile.load_left(*corner, lane, transposed=not by_depth)
        assert half is not None
        places = [(row + i + lane // 4, term + k + lane % 4 * 2) for k in (0, 8) for i in (0, 8)]
        pairs = (
            tile.at(i, k).load(0, 2) if by_depth else vector([tile.at(k, i)[0], tile.at(k + 1, i)[0]])
            for i, k in places
        )
        return tuple(reinterpret(cast(pair, half), int32) for pair in pairs)

    def _right(self, tile: SwizzledTile, column: Size, term: Size) -> tuple[Expr, ...]:
        by_depth = self._problem.right.by_depth
        corner = (column, term) if by_depth else (term, column)
        return tile.load_right(*corner, self._lane, transposed=not by_depth)


class ThreadTile(Microkernel):
    """In exact arithmetic. A warp is four threads down and eight across, which share what they read."""

    def __init__(self, kernel: GpuBuilder, plan: Plan) -> None:
        super().__init__(kernel, plan)
        tile, problem, (slices, down, across) = plan.tile, plan.problem, plan.tile.grid
        self._chunk, tall = VECTOR_BYTES // problem.total.itemsize, min(down, 4)
        self._slice, i, j, row, column = unflatten(
            kernel.thread, (slices, down // tall, across // 8, tall, 8)
        )
        self._rows = self._runs(problem.left, i * tall + row, down, tile.part_rows)
        self._columns = self._runs(problem.right, j * 8 + column, across, tile.part_columns)
        zeros = Const(0, problem.total, tile.part_columns)
        self.sums = [self._b.cell(zeros, "sums") for _ in range(tile.part_rows)]

    def chunk_bytes(self, matrix: Matrix) -> int:
        return VECTOR_BYTES if matrix.by_depth else BANKS_BYTES  # which moves nothing

    def multiply(self, left: SwizzledTile, right: SwizzledTile) -> None:
        tile, problem, sums = self._tile, self._problem, [cell.value for cell in self.sums]
        for first in range(0, tile.depth, self._chunk * tile.slices):
            term = first + self._slice * self._chunk
            lefts = self._read(problem.left, left, self._rows, term)
            for factors, row in zip(lefts, self._read(problem.right, right, self._columns, term)):
                others = vector(row) if len(row) > 1 else row[0]
                sums = [self._b.let(fma(factor, others, total)) for factor, total in zip(factors, sums)]
        for cell, total in zip(self.sums, sums):
            cell.value = total

    def store(self, results: SwizzledTile) -> None:
        results = results.stage(self._slice)
        for cell, row in zip(self.sums, (first + at for first, count in self._rows for at in range(count))):
            sums = cell.value
            for number, (column, count) in enumerate(self._columns):
                results.at(row, column).store(0, _lanes(sums, number * count, count))

    def _runs(self, matrix: Matrix, place: Size, threads: int, lines: int) -> list[tuple[Size, int]]:
        """A thread's lines, as the first and the count of each run. Neighbours take neighbouring runs."""
        count = 1 if matrix.by_depth else min(lines, self._chunk)
        return [(place * count + at * threads, count) for at in range(0, lines, count)]

    def _read(
        self, matrix: Matrix, tile: SwizzledTile, runs: list[tuple[Size, int]], term: Size
    ) -> list[list[Expr]]:
        """For each of a chunk of terms, its value in each line."""
        if matrix.by_depth:
            chunks = [tile.at(line, term).load(0, self._chunk) for line, _ in runs]
            return [[_lanes(chunk, k, 1) for chunk in chunks] for k in range(self._chunk)]
        rows = [[tile.at(term + k, line).load(0, count) for line, count in runs] for k in range(self._chunk)]
        return [[_lanes(run, at, 1) for run in row for at in range(run.lanes)] for row in rows]


def _lanes(value: Expr, first: int, count: int) -> Expr:
    return value if value.lanes == count else shuffle(range(first, first + count), value)
