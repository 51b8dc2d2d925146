"""Products of a few rows, whose time is that of reading the right operand once.

A team of up to a warp takes a column, and reads it straight into registers, 16 bytes to a thread. The block
shares a panel of the rows in shared memory, which it fills while those reads are in flight.
"""

from tensmith.backends.cuda.gpus import VECTOR_BYTES, WARP
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.loading import converted, readable
from tensmith.backends.cuda.kernels.gemm.operands import CodedWeight, Matrix
from tensmith.backends.cuda.kernels.gemm.problems import Problem
from tensmith.backends.cuda.kernels.gemm.tiles import ENOUGH_BLOCKS, MOST_PLAIN_TERMS, PRODUCTS_A_BLOCK
from tensmith.backends.cuda.kernels.instructions import barrier
from tensmith.backends.cuda.kernels.team import across_warp
from tensmith.backends.cuda.kernels.tensor_cores import SwizzledTile
from tensmith.base.dtypes import float32
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, Expr, equal, expr, fma, select, shuffle
from tensmith.ir.expr.size import Poly, Size, at_most, ceil_div, estimate, minimum
from tensmith.ir.schedule.accumulator import Accumulator
from tensmith.ir.schedule.lanes import SCALAR, across_lanes

FEW_ROWS = 4
_THREADS = 128
_IN_FLIGHT = 4  # vectors that a thread asks for before it waits
_MOST_PRODUCTS = 512  # that a thread makes from one panel, in unrolled code
_FLOATS = VECTOR_BYTES // float32.itemsize


def is_gemv(problem: Problem) -> bool:
    """Much work in few columns is left to GEMM, which can split the sums."""
    right, blocks = problem.right, estimate(problem.batches * problem.columns) * WARP // _THREADS
    if not (isinstance(problem.rows, int) and problem.rows <= FEW_ROWS and problem.total is float32):
        return False
    is_small = at_most(problem.depth, min(MOST_PLAIN_TERMS, PRODUCTS_A_BLOCK // WARP))
    return right.by_depth and right.width >= _FLOATS and (is_small or blocks >= ENOUGH_BLOCKS)


def gemv_kernel(kernel: GpuBuilder, problem: Problem) -> None:
    b, rows, width = kernel.b, estimate(problem.rows), problem.right.width
    vectors, all_columns = (
        estimate(ceil_div(problem.depth, width), 1024),
        estimate(problem.batches * problem.columns),
    )
    teams = sorted((WARP, 16, 8), key=lambda size: -(-vectors // size) * size * (1 + 2 / size))
    team = kernel.choices.number("team", *teams)
    full = 4 * kernel.gpu.multiprocessors * _THREADS
    each = kernel.choices.number("columns", *[n for n in (4, 2) if all_columns * team >= n * full], 1, 2, 4)
    unrolled = max(min(_IN_FLIGHT // each, -(-vectors // team), _MOST_PRODUCTS // (rows * each * width)), 1)

    span = _THREADS // team * each
    across = ceil_div(problem.columns, span)
    block, thread = kernel.launch(problem.batches * across, _THREADS)
    batch, number = unflatten(block, (problem.batches, across))
    if isinstance(problem.batch, Poly):
        b.bind(problem.batch, expr(batch))
    rank, wanted = thread % team, [number * span + thread // team * each + at for at in range(each)]
    columns = [b.index(expr(minimum(at, problem.columns - 1)), "column", problem.columns) for at in wanted]
    length = team * unrolled  # of a panel, in vectors
    panel = SwizzledTile(kernel.shared_memory(float32, rows * length * width), length, width)
    panels = ceil_div(problem.depth, length * width)
    totals = [[Accumulator(b, "sum", Const(0, float32), 1, panels) for _ in columns] for _ in range(rows)]
    with b.loop(panels, "panel") as step:
        places = [at * team + rank for at in range(unrolled)]
        terms = [_safe(kernel, (step * length + place) * width, problem.depth, width) for place in places]
        weights = [[_weights(problem.right, column, term, width) for column in columns] for term, _ in terms]
        _fill(kernel, problem, panel, step * length * width)
        barrier(b)
        for row, row_totals in enumerate(totals):
            for place, (_, is_term), factors in zip(places, terms, weights):
                chunks = [panel.stage(row).at(place, at).load(0, _FLOATS) for at in range(0, width, _FLOATS)]
                for total, (levels, scale) in zip(row_totals, factors):
                    part = _dot(chunks, levels)
                    total.include(select(is_term, part if scale is None else part * scale, 0))
        barrier(b)
    _store(
        kernel,
        problem,
        [[across_warp(b, "sum", x.result(), team) for x in row] for row in totals],
        team,
        wanted[0],
    )


def _safe(kernel: GpuBuilder, term: Size, depth: Size, width: int) -> tuple[Size, Expr]:
    """A term that may be read in place of `term`, and whether they are the same."""
    is_term = expr(term) < depth
    return readable(kernel.b, term, is_term, width), is_term


def _weights(matrix: Matrix, column: Size, term: Size, width: int) -> tuple[Expr, Expr | None]:
    if isinstance(matrix, CodedWeight):
        return matrix.levels(column, term, width)
    return converted(matrix.read(column, term, width), float32), None


def _fill(kernel: GpuBuilder, problem: Problem, panel: SwizzledTile, first: Size) -> None:
    left, b = problem.left, kernel.b
    width, terms = min(left.width, _FLOATS) if left.by_depth else 1, panel.rows * panel.columns
    together = min(-(-terms // (_THREADS * width)), _IN_FLIGHT)
    with b.loop(-(-terms // (_THREADS * width * together)), "turn") as turn:
        for row in range(estimate(problem.rows)):
            for at in range(together):
                place = ((turn * together + at) * _THREADS + kernel.thread) * width
                with b.if_(expr(place) < terms):
                    term, is_term = _safe(kernel, first + place, problem.depth, width)
                    value = converted(left.read(row, term, width), float32)
                    value = select(is_term & left.inside(row, term), value, 0)
                    panel.stage(row).at(place // panel.columns, place % panel.columns).store(0, value)


def _dot(chunks: list[Expr], weights: Expr) -> Expr:
    parts = (shuffle(range(at, at + _FLOATS), weights) for at in range(0, weights.lanes, _FLOATS))
    total = chunks[0] * next(parts)
    for chunk, part in zip(chunks[1:], parts):
        total = fma(chunk, part, total)
    return across_lanes("sum", total)


def _store(kernel: GpuBuilder, problem: Problem, sums: list[list[Expr]], team: int, first: Size) -> None:
    """Every thread of a team has all its sums, so each finishes another."""
    b, values, each = kernel.b, [value for row in sums for value in row], len(sums[0])
    with b.loop(-(-len(values) // team), "turn") as turn:
        number = turn * team + kernel.thread % team
        value = values[0]
        for at, other in enumerate(values[1:], 1):
            value = select(equal(number, at), other, value)
        column = first + number % each
        with b.if_((expr(number) < len(values)) & (expr(column) < problem.columns)):
            row = b.index(expr(number // each), "row", problem.rows)
            index = problem.result_index(row, b.index(expr(column), "column", problem.columns))
            kernel.finish_product(index, value, SCALAR)
