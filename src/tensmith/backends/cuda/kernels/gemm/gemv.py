"""Products of a few rows at a time, whose time is that of reading the right operand once.

A team of up to a warp takes a column, and reads it straight into registers, 16 bytes to a thread. The block
shares a panel of the rows in shared memory, which it fills while those reads are in flight.

The order of a sum depends on the team's size alone, and not on how many rows or columns a block takes.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tensmith.backends.cuda.gpus import VECTOR_BYTES, WARP
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.coded import CodedWeight
from tensmith.backends.cuda.kernels.gemm.loading import converted, readable
from tensmith.backends.cuda.kernels.gemm.problems import Problem
from tensmith.backends.cuda.kernels.gemm.tiles import ENOUGH_BLOCKS, MOST_PLAIN_TERMS
from tensmith.backends.cuda.kernels.instructions import barrier
from tensmith.backends.cuda.kernels.scalars import dot, lanes_of
from tensmith.backends.cuda.kernels.team import across_warp
from tensmith.backends.cuda.kernels.tensor_cores import SwizzledTile
from tensmith.base.dtypes import float32
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import Const, Expr, equal, expr, select
from tensmith.ir.expr.size import Size, at_most, ceil_div, estimate, minimum
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.accumulator import Accumulator
from tensmith.ir.schedule.lanes import SCALAR

FEW_ROWS = 4
THREADS = 128
_IN_FLIGHT = 4  # vectors that a thread asks for before it waits
_MOST_PRODUCTS = 512  # that a thread makes from one panel, in unrolled code
_FLOATS = VECTOR_BYTES // float32.itemsize


def can_stream(problem: Problem) -> bool:
    """Much work in few columns is left to GEMM, which can split the sums."""
    blocks = estimate(problem.batches * problem.columns) * WARP // THREADS
    fills = blocks >= ENOUGH_BLOCKS or at_most(problem.depth, MOST_PLAIN_TERMS)
    return problem.total is float32 and vector_width(problem) >= _FLOATS and fills


def vector_width(problem: Problem) -> int:
    """The terms that a thread reads at once."""
    return problem.right.width if problem.right.by_depth else 1


class Gemv:
    """A block takes `rows` rows: by default all, or just one if only a call knows how many there are.

    A team takes `columns` columns: by default as many as still leave enough blocks.
    """

    def __init__(
        self, kernel: GpuBuilder, problem: Problem, threads: int = THREADS, rows: int = 0, columns: int = 0
    ) -> None:
        self._kernel, self._b, self._problem, self.threads = kernel, kernel.b, problem, threads
        self.rows = rows or (problem.rows if isinstance(problem.rows, int) else 1)
        self._width = vector_width(problem)
        vectors = estimate(ceil_div(problem.depth, self._width), 1024)
        teams = sorted(
            (WARP, 16, 8), key=lambda size: -(-vectors // size) * (size + 2)
        )  # fewest idle threads
        self._team = kernel.choices.number("team", *teams)
        waves = estimate(problem.batches * problem.columns) * self._team // (kernel.gpu.multiprocessors * 512)
        self.columns = columns or kernel.choices.number(
            "columns", *[n for n in (4, 2) if waves >= n], 1, 2, 4
        )
        most = _MOST_PRODUCTS // (self.rows * self.columns * self._width)
        self._unrolled = max(min(_IN_FLIGHT // self.columns, -(-vectors // self._team), most), 1)
        self._span = threads // self._team * self.columns
        self._grid = problem.batches, ceil_div(problem.columns, self._span), ceil_div(problem.rows, self.rows)
        self.blocks = self._grid[0] * self._grid[1] * self._grid[2]
        self.shared_bytes = self.rows * self._team * self._unrolled * self._width * float32.itemsize

    def emit(self, memory: Array) -> None:
        kernel, b, problem = self._kernel, self._b, self._problem
        batch, across, down = unflatten(kernel.block, self._grid)
        problem.bind_batch(b, batch)
        top = 0 if self._grid[2] == 1 else b.index(expr(down), "down", self._grid[2]) * self.rows
        first = across * self._span + kernel.thread // self._team * self.columns
        columns = [self._clamped(first + at, problem.columns) for at in range(self.columns)]
        rows = [self._clamped(top + at, problem.rows) for at in range(self.rows)]
        with self._each_matrix(rows):
            self._store(self._sums(memory, rows, columns), top, first)

    @contextmanager
    def _each_matrix(self, rows: list[Size]) -> Iterator[None]:
        """Loop over the right operands that the block's rows meet."""
        yield

    def _finish(self, index: Index, value: Expr) -> None:
        self._kernel.finish_product(index, value, SCALAR)

    def _clamped(self, position: Size, extent: Size) -> Size:
        """Lines past the last repeat it, so that no read needs a branch."""
        inside = minimum(position, extent - 1)
        return inside if isinstance(inside, int) else self._b.index(expr(inside), "line", extent)

    def _sums(self, memory: Array, rows: list[Size], columns: list[Size]) -> list[Expr]:
        b, problem, team, width = self._b, self._problem, self._team, self._width
        chunk = min(width, _FLOATS)
        panel = SwizzledTile(memory.view(float32), team * self._unrolled, width, chunk * float32.itemsize)
        steps, each = (ceil_div(problem.depth, count * width) for count in (panel.rows, team))
        totals = [[Accumulator(b, "sum", Const(0, float32), 1, each) for _ in columns] for _ in rows]
        is_ragged = problem.depth % (panel.rows * width) != 0
        with b.if_(expr(problem.node.inputs[0].size) > 0), b.loop(steps, "step") as step:
            places = [at * team + self._kernel.thread % team for at in range(self._unrolled)]
            terms = [(step * panel.rows + place) * width for place in places]
            weights = [self._weights(columns, term) for term in terms]
            self._fill(panel, rows, step * panel.rows * width)
            barrier(b)
            for number, row_totals in enumerate(totals):
                for place, term, factors in zip(places, terms, weights):
                    chunks = [
                        panel.stage(number).at(place, at).load(0, chunk) for at in range(0, width, chunk)
                    ]
                    x = [lane for each in chunks for lane in lanes_of(each)]
                    for total, (levels, scale) in zip(row_totals, factors):
                        part = dot(x, lanes_of(levels)) * scale
                        total.include(select(expr(term) < problem.depth, part, 0) if is_ragged else part)
            barrier(b)
        return [across_warp(b, "sum", total.result(), team) for row_totals in totals for total in row_totals]

    def _weights(self, columns: list[Size], term: Size) -> list[tuple[Expr, Expr | float]]:
        """A vector of each column, and a scale that is cheaper to apply to its sum."""
        matrix, width = self._problem.right, self._width
        term = readable(self._b, term, expr(term) < self._problem.depth, width)
        if isinstance(matrix, CodedWeight):
            return [matrix.levels(column, term, width) for column in columns]
        return [(converted(matrix.read(column, term, width), float32), 1) for column in columns]

    def _fill(self, panel: SwizzledTile, rows: list[Size], first_term: Size) -> None:
        left, b, terms = self._problem.left, self._b, panel.rows * panel.columns
        width = min(left.width, panel.chunk) if left.by_depth else 1
        together = min(-(-terms // (self.threads * width)), _IN_FLIGHT)
        with b.loop(-(-terms // (self.threads * width * together)), "turn") as turn:
            for at in range(together):
                place = ((turn * together + at) * self.threads + self._kernel.thread) * width
                with b.if_(expr(place) < terms):
                    is_term = expr(first_term + place) < self._problem.depth
                    term = readable(b, first_term + place, is_term, width)
                    for number, row in enumerate(rows):
                        value = converted(left.read(row, term, width), float32)
                        value = select(is_term & left.inside(row, term), value, 0)
                        panel.stage(number).at(place // panel.columns, place % panel.columns).store(0, value)

    def _store(self, sums: list[Expr], first_row: Size, first_column: Size) -> None:
        """Every thread of a team has all its sums, so each finishes another."""
        b, problem = self._b, self._problem
        with b.loop(-(-len(sums) // self._team), "turn") as turn:
            number, value = turn * self._team + self._kernel.thread % self._team, sums[0]
            for at, other in enumerate(sums[1:], 1):
                value = select(equal(number, at), other, value)
            row, column = first_row + number // self.columns, first_column + number % self.columns
            with b.if_(
                (expr(number) < len(sums)) & (expr(row) < problem.rows) & (expr(column) < problem.columns)
            ):
                place = (
                    b.index(expr(row), "row", problem.rows),
                    b.index(expr(column), "column", problem.columns),
                )
                self._finish(problem.result_index(*place), value)
