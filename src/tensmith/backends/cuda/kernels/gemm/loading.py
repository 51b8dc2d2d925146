"""Brings each step's part of an operand to shared memory. Neighbouring threads copy neighbouring vectors."""

from collections.abc import Callable
from dataclasses import dataclass

from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.operands import Matrix
from tensmith.backends.cuda.kernels.gemm.tiles import Plan
from tensmith.backends.cuda.kernels.tensor_cores import SwizzledTile, copy_async
from tensmith.base.dtypes import DType, float32
from tensmith.ir.expr.formula import all_of
from tensmith.ir.expr.scalar import Expr, cast, expr, select
from tensmith.ir.expr.size import Size, minimum
from tensmith.ir.loop.builder import Builder


@dataclass(frozen=True, eq=False)
class _Copy:
    """A vector that a thread copies in every step."""

    place: tuple[Size, Size]  # in the tile
    line: Size
    term: Size  # from the start of the step
    in_tile: Expr  # a small tile has nothing for some threads
    in_matrix: Expr


class Loader:
    """A tile lies as its operand does, so a copy never transposes."""

    def __init__(
        self, kernel: GpuBuilder, plan: Plan, matrix: Matrix, tiles: SwizzledTile, first: Size, extent: Size
    ) -> None:
        """The block's lines start at `first`, and the operand has `extent` of them."""
        self._b, self._matrix, self._tiles, self._depth = kernel.b, matrix, tiles, plan.tile.depth
        lines = tiles.rows if matrix.by_depth else tiles.columns
        self._width, self._is_async = plan.copy_width(matrix, lines), plan.is_async(matrix, lines)
        across, is_ragged = tiles.columns // self._width, extent % lines != 0
        self._copies: list[_Copy] = []
        for start in range(0, tiles.rows * across, kernel.threads):
            number = start + kernel.thread
            row, column = number // across, number % across * self._width
            line, term = (first + row, column) if matrix.by_depth else (first + column, row)
            in_tile = expr(number) < tiles.rows * across
            in_matrix = self._b.let(all_of([expr(line) < extent] * is_ragged))
            if not self._is_async and (is_ragged or start + kernel.threads > tiles.rows * across):
                unit = 1 if matrix.by_depth else self._width  # it reads whether or not it should
                line = (
                    self._b.index(expr(minimum(line // unit, extent // unit - 1)), "line", extent // unit)
                    * unit
                )
            matrix.prepare(line)
            self._copies.append(_Copy((row, column), line, term, in_tile, in_matrix))

    def start(self, step: Size, end: Size, stage: Size) -> Callable[[], None]:
        """Start to fill a stage, with zeros from the term `end` on. Call the result to finish."""
        b, matrix, tile = self._b, self._matrix, self._tiles.stage(stage)
        pending: list[tuple[_Copy, Expr]] = []
        for copy in self._copies:
            term = step * self._depth + copy.term
            is_term = expr(term) < end
            if self._is_async:
                valid = copy.in_matrix & is_term & matrix.inside(copy.line, term)
                source, size = b.let(matrix.address(copy.line, term)), self._width * matrix.dtype.itemsize
                with b.if_(copy.in_tile):
                    copy_async(b, tile.address(*copy.place), source, valid, size)
            else:
                term = readable(b, term, is_term, self._width if matrix.by_depth else 1)
                value = converted(matrix.read(copy.line, term, self._width), tile.memory.dtype)
                pending.append((copy, select(is_term & matrix.inside(copy.line, term), value, 0)))

        def finish() -> None:
            for copy, value in pending:
                with b.if_(copy.in_tile):
                    tile.at(*copy.place).store(0, value)

        return finish


def readable(b: Builder, term: Size, exists: Expr, width: int) -> Size:
    """`term`, or else the first. A read that needs no branch can start long before its value is used."""
    return b.index(select(exists, expr(term // width), 0), "term") * width


def converted(value: Expr, dtype: DType) -> Expr:
    return cast(cast(value, float32) if value.dtype.is_half and value.dtype is not dtype else value, dtype)
