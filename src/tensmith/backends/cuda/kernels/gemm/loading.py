"""Brings each step's part of an operand to shared memory. Neighbouring threads copy neighbouring vectors."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.operands import Matrix
from tensmith.backends.cuda.kernels.gemm.tiles import Plan
from tensmith.backends.cuda.kernels.tensor_cores import SwizzledTile, copy_async
from tensmith.base.dtypes import DType, float32
from tensmith.ir.expr.scalar import Expr, cast, expr, select
from tensmith.ir.expr.size import Size, minimum


class Loader:
    """A tile lies as its operand does, so a copy never transposes."""

    def __init__(
        self, kernel: GpuBuilder, plan: Plan, matrix: Matrix, tiles: SwizzledTile, first: Size, extent: Size
    ) -> None:
        """The block's lines start at `first`, and the operand has `extent` of them."""
        self._b, self._matrix, self._tiles, self._depth = kernel.b, matrix, tiles, plan.tile.depth
        lines = tiles.rows if matrix.by_depth else tiles.columns
        self._width, self._is_async = plan.copy_width(matrix, lines), plan.is_async(matrix, lines)
        across = tiles.columns // self._width
        count, self._is_active = tiles.rows * across, expr(kernel.thread) < tiles.rows * across
        self._is_sparse = count < kernel.threads
        self._copies: list[tuple[Size, Size, Size, Size, Expr]] = []
        for number in range(0, count, kernel.threads):
            row, column = (number + kernel.thread) // across, (number + kernel.thread) % across * self._width
            line, term = (first + row, column) if matrix.by_depth else (first + column, row)
            exists = expr(True, self._is_active.dtype) if extent % lines == 0 else expr(line) < extent
            if not self._is_async and (extent % lines != 0 or self._is_sparse):  # it reads before it asks
                unit = 1 if matrix.by_depth else self._width
                line = (
                    self._b.index(expr(minimum(line // unit, extent // unit - 1)), "line", extent // unit)
                    * unit
                )
            matrix.prepare(line)
            self._copies.append((row, column, line, term, self._b.let(exists)))

    def start(self, step: Size, end: Size, stage: Size) -> Callable[[], None]:
        """Start to fill a stage, with zeros from the term `end` on. Call the result to finish."""
        b, matrix, tile = self._b, self._matrix, self._tiles.stage(stage)
        pending: list[tuple[Size, Size, Expr, Expr]] = []
        for row, column, line, offset, exists in self._copies:
            term = step * self._depth + offset
            is_term = expr(term) < end
            if self._is_async:
                valid = exists & is_term & matrix.inside(line, term)
                with self._if_active():
                    size = self._width * matrix.dtype.itemsize
                    copy_async(b, tile.address(row, column), matrix.address(line, term), valid, size)
                continue
            unit = self._width if matrix.by_depth else 1
            term = b.index(select(is_term, expr(term // unit), 0), "term") * unit
            value = matrix.read(line, term, self._width)
            pending.append((row, column, is_term & matrix.inside(line, term), value))

        def finish() -> None:
            for row, column, valid, value in pending:
                with self._if_active():
                    tile.at(row, column).store(0, select(valid, converted(value, tile.memory.dtype), 0))

        return finish

    def _if_active(self) -> AbstractContextManager[None]:
        return self._b.if_(self._is_active) if self._is_sparse else nullcontext()


def converted(value: Expr, dtype: DType) -> Expr:
    return cast(cast(value, float32) if value.dtype.is_half and value.dtype is not dtype else value, dtype)
