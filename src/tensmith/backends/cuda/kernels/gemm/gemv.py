"""Products of a few rows, whose time is that of reading the right operand once.

A team of up to a warp takes a column, and reads it straight into registers, 16 bytes to a thread. The block
shares a panel of the rows in shared memory, which it fills while those reads are in flight.
"""

from tensmith.backends.cuda.gpus import VECTOR_BYTES, WARP
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.loading import converted, readable
from tensmith.backends.cuda.kernels.gemm.operands import CodedWeight
from tensmith.backends.cuda.kernels.gemm.problems import Problem
from tensmith.backends.cuda.kernels.gemm.tiles import ENOUGH_BLOCKS, MOST_PLAIN_TERMS
from tensmith.backends.cuda.kernels.instructions import barrier
from tensmith.backends.cuda.kernels.team import across_warp
from tensmith.backends.cuda.kernels.tensor_cores import SwizzledTile
from tensmith.base.dtypes import float32
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, Expr, equal, expr, fma, select, shuffle
from tensmith.ir.expr.size import Size, at_most, ceil_div, estimate, minimum
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.accumulator import Accumulator
from tensmith.ir.schedule.lanes import SCALAR, across_lanes

FEW_ROWS = 4
THREADS = 128
_IN_FLIGHT = 4  # vectors that a thread asks for before it waits
_MOST_PRODUCTS = 512  # that a thread makes from one panel, in unrolled code
_FLOATS = VECTOR_BYTES // float32.itemsize


def can_stream(problem: Problem) -> bool:
    """Much work in few columns is left to GEMM, which can split the sums."""
    right, blocks = problem.right, estimate(problem.batches * problem.columns) * WARP // THREADS
    fills = blocks >= ENOUGH_BLOCKS or at_most(problem.depth, MOST_PLAIN_TERMS)
    return problem.total is float32 and right.by_depth and right.width >= _FLOATS and fills


class Gemv:
    """A block takes all the rows, or just one if only a call knows how many there are."""

    def __init__(self, kernel: GpuBuilder, problem: Problem, threads: int = THREADS) -> None:
        self._kernel, self._b, self._problem, self.threads = kernel, kernel.b, problem, threads
        self._rows, self._width = problem.rows if isinstance(problem.rows, int) else 1, problem.right.width
        vectors = estimate(ceil_div(problem.depth, self._width), 1024)
        teams = sorted(
            (WARP, 16, 8), key=lambda size: -(-vectors // size) * (size + 2)
        )  # fewest idle threads
        self._team = kernel.choices.number("team", *teams)
        waves = estimate(problem.batches * problem.columns) * self._team // (kernel.gpu.multiprocessors * 512)
        self._columns = kernel.choices.number("columns", *[n for n in (4, 2) if waves >= n], 1, 2, 4)
        most = _MOST_PRODUCTS // (self._rows * self._columns * self._width)
        self._unrolled = max(min(_IN_FLIGHT // self._columns, -(-vectors // self._team), most), 1)
        self._span = threads // self._team * self._columns
        self._grid = problem.batches, ceil_div(problem.columns, self._span), problem.rows // self._rows
        self.blocks = self._grid[0] * self._grid[1] * self._grid[2]
        self.shared_bytes = self._rows * self._team * self._unrolled * self._width * float32.itemsize

    def emit(self, memory: Array) -> None:
        kernel, b, problem, team, width = self._kernel, self._b, self._problem, self._team, self._width
        batch, across, down = unflatten(kernel.block, self._grid)
        problem.bind_batch(b, batch)
        row = 0 if self._grid[2] == 1 else b.index(expr(down), "row", problem.rows)
        first = across * self._span + kernel.thread // team * self._columns
        columns = [
            b.index(expr(minimum(first + at, problem.columns - 1)), "column", problem.columns)
            for at in range(self._columns)
        ]
        panel = SwizzledTile(memory.view(float32), team * self._unrolled, width)
        steps = ceil_div(problem.depth, panel.rows * width)
        totals = [
            [Accumulator(b, "sum", Const(0, float32), 1, steps) for _ in columns] for _ in range(self._rows)
        ]
        with b.if_(expr(problem.node.inputs[0].size) > 0), b.loop(steps, "step") as step:
            places = [at * team + kernel.thread % team for at in range(self._unrolled)]
            terms = [(step * panel.rows + place) * width for place in places]
            weights = [self._weights(columns, term) for term in terms]
            self._fill(panel, row, step * panel.rows * width)
            barrier(b)
            for number, row_totals in enumerate(totals):
                for place, term, factors in zip(places, terms, weights):
                    chunks = [
                        panel.stage(number).at(place, at).load(0, _FLOATS) for at in range(0, width, _FLOATS)
                    ]
                    for total, (levels, scale) in zip(row_totals, factors):
                        total.include(select(expr(term) < problem.depth, _dot(chunks, levels) * scale, 0))
            barrier(b)
        self._store(
            [across_warp(b, "sum", total.result(), team) for each in totals for total in each], row, first
        )

    def _weights(self, columns: list[Size], term: Size) -> list[tuple[Expr, Expr | float]]:
        """A vector of each column, and a scale that is cheaper to apply to its sum."""
        matrix, width = self._problem.right, self._width
        term = readable(self._b, term, expr(term) < self._problem.depth, width)
        if isinstance(matrix, CodedWeight):
            return [matrix.levels(column, term, width) for column in columns]
        return [(converted(matrix.read(column, term, width), float32), 1) for column in columns]

    def _fill(self, panel: SwizzledTile, first_row: Size, first_term: Size) -> None:
        left, b, terms = self._problem.left, self._b, panel.rows * panel.columns
        width = min(left.width, _FLOATS) if left.by_depth else 1
        together = min(-(-terms // (self.threads * width)), _IN_FLIGHT)
        with b.loop(-(-terms // (self.threads * width * together)), "turn") as turn:
            for at in range(together):
                place = ((turn * together + at) * self.threads + self._kernel.thread) * width
                with b.if_(expr(place) < terms):
                    is_term = expr(first_term + place) < self._problem.depth
                    term = readable(b, first_term + place, is_term, width)
                    for row in range(self._rows):
                        value = converted(left.read(first_row + row, term, width), float32)
                        value = select(is_term & left.inside(first_row + row, term), value, 0)
                        panel.stage(row).at(place // panel.columns, place % panel.columns).store(0, value)

    def _store(self, sums: list[Expr], first_row: Size, first_column: Size) -> None:
        """Every thread of a team has all its sums, so each finishes another."""
        b, problem = self._b, self._problem
        with b.loop(-(-len(sums) // self._team), "turn") as turn:
            number, value = turn * self._team + self._kernel.thread % self._team, sums[0]
            for at, other in enumerate(sums[1:], 1):
                value = select(equal(number, at), other, value)
            column = first_column + number % self._columns
            with b.if_((expr(number) < len(sums)) & (expr(column) < problem.columns)):
                row = b.index(expr(first_row + number // self._columns), "row", problem.rows)
                index = problem.result_index(row, b.index(expr(column), "column", problem.columns))
                self._kernel.finish_product(index, value, SCALAR)


def _dot(chunks: list[Expr], weights: Expr) -> Expr:
    parts = [shuffle(range(at, at + _FLOATS), weights) for at in range(0, weights.lanes, _FLOATS)]
    total = chunks[0] * parts[0]
    for chunk, part in zip(chunks[1:], parts[1:]):
        total = fma(chunk, part, total)
    return across_lanes("sum", total)
