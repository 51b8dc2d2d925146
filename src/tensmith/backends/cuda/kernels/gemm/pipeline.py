"""The GEMM template. Each block takes one tile of the result, and walks along the depth in steps:

    for step in range(stages - 1):
        start copying step into its stage of shared memory
    for step in range(steps):
        wait for this step's copies, and for the other threads
        start copying step + stages - 1, into the stage that the last step read
        multiply this step's stage

So there is one barrier in a step, and the reads of several steps are in flight while it multiplies.
"""

from collections.abc import Callable

from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.loading import Loader
from tensmith.backends.cuda.kernels.gemm.microkernels import PAIRS_BYTES, Microkernel, ThreadTile, WarpTile
from tensmith.backends.cuda.kernels.gemm.results import Results
from tensmith.backends.cuda.kernels.gemm.tiles import Plan
from tensmith.backends.cuda.kernels.instructions import barrier
from tensmith.backends.cuda.kernels.tensor_cores import SwizzledTile, commit_copies, wait_for_copies
from tensmith.base.dtypes import int64, uint32
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import cast, equal, expr, select
from tensmith.ir.expr.size import Size, ceil_div, minimum
from tensmith.ir.loop.builder import Array, Builder

_MOST_IN_BAND = 8  # rows of tiles whose blocks run together, so that they find each other's operands in L2
_BLOCK_TERMS = 512  # of a long sum, that a total takes before it is emptied into another


def emit_gemm(kernel: GpuBuilder, plan: Plan, memory: Array) -> None:
    b, block, problem, tile = kernel.b, kernel.block, plan.problem, plan.tile
    splits = plan.splits if isinstance(plan.splits, int) else b.index(expr(plan.splits), "splits", low=1)
    number, split = b.index(expr(block // splits), "tile", plan.tiles), block % splits
    corner = _corner(b, plan, number)
    worker = (WarpTile if problem.half else ThreadTile)(kernel, plan)
    begin, end = (_named(b, at * plan.steps // splits, plan.steps + 1) for at in (split, split + 1))
    with b.if_(expr(problem.node.inputs[0].size) > 0):
        _accumulate(kernel, plan, worker, memory, corner, (begin, end))
    sums = SwizzledTile(memory.view(problem.total), tile.rows, tile.columns, PAIRS_BYTES)
    worker.store(sums)
    barrier(b)
    results = Results(kernel, plan, sums, corner)
    if splits == 1:
        results.store()
    else:
        with b.if_(results.combine(number, split, splits)):
            results.store()


def _named(b: Builder, size: Size, high: Size) -> Size:
    """As a variable that LLVM knows to have 32 bits, since a GPU divides those much faster."""
    return size if isinstance(size, int) else b.index(cast(cast(expr(size), uint32), int64), "n", high)


def _corner(b: Builder, plan: Plan, number: Size) -> tuple[Size, Size]:
    """Bind the batch of a tile, and give its first row and column."""
    problem, tile = plan.problem, plan.tile
    down, across = ceil_div(problem.rows, tile.rows), ceil_div(problem.columns, tile.columns)
    band = next(n for n in range(_MOST_IN_BAND, 0, -1) if down % n == 0)
    batch, bands, column, row = unflatten(number, (problem.batches, down // band, across, band))
    problem.bind_batch(b, batch)
    return _named(b, bands * band + row, down) * tile.rows, _named(b, column, across) * tile.columns


def _accumulate(
    kernel: GpuBuilder,
    plan: Plan,
    worker: Microkernel,
    memory: Array,
    corner: tuple[Size, Size],
    steps: tuple[Size, Size],
) -> None:
    b, problem, depth, (begin, end) = kernel.b, plan.problem, plan.tile.depth, steps
    tiles, loaders = [], []
    for (matrix, lines), first, extent in zip(plan.sides, corner, (problem.rows, problem.columns)):
        shape, dtype = (lines, depth) if matrix.by_depth else (depth, lines), problem.staged_type(matrix)
        tiles.append(SwizzledTile(memory.view(dtype), *shape, worker.chunk_bytes(matrix)))
        loaders.append(Loader(kernel, plan, matrix, tiles[-1], first, extent))
        memory = memory.shifted(plan.stages * lines * depth * dtype.itemsize)
    limit = problem.depth if plan.splits == 1 else b.index(expr(minimum(end * depth, problem.depth)), "limit")

    def start(step: Size, stage: Size) -> list[Callable[[], None]]:
        step = _named(b, step, plan.steps + plan.stages)
        unfinished = [loader.start(step, limit, stage) for loader in loaders]
        commit_copies(b)
        return unfinished

    with b.loop(plan.stages - 1, "stage") as stage:
        for finish in start(begin + stage, stage):
            finish()
    totals = [b.cell(cell.value, "totals") for cell in worker.sums] if plan.is_long else []
    reading, writing = b.cell(expr(0, uint32), "reading"), b.cell(expr(plan.stages - 1, uint32), "writing")
    with b.loop(end, "step", begin=begin) as step:
        now, later = (b.index(cast(cell.value, int64), "stage", plan.stages) for cell in (reading, writing))
        wait_for_copies(b, plan.stages - 2)
        barrier(b)
        unfinished = start(step + plan.stages - 1, later)
        worker.multiply(*(each.stage(now) for each in tiles))
        for finish in unfinished:
            finish()
        writing.value = last = reading.value
        reading.value = select(equal(last, plan.stages - 1), 0, last + 1)
        if totals:
            with b.if_(equal((step + 1) % (_BLOCK_TERMS * plan.tile.slices // depth), 0)):
                for cell, total in zip(worker.sums, totals):
                    total.value += cell.value
                    cell.value = 0
    for cell, total in zip(worker.sums, totals):
        cell.value += total.value
    wait_for_copies(b)
    barrier(b)
