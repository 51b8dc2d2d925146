"""Softmax, normalisations, and any other chain of last-axis reductions. A team of threads takes each row.

A row that fits in the team's registers is read once. A longer one is read again by each reduction, mostly
from the cache. Where the length is symbolic, the kernel has both forms, and the length picks one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tensmith.backends.cuda.gpus import MOST_THREADS, VECTOR_BYTES, WARP
from tensmith.backends.cuda.kernels.alignment import aligned_width
from tensmith.backends.cuda.kernels.builder import BLOCK_THREADS, LARGE, GpuBuilder
from tensmith.backends.cuda.kernels.team import Team
from tensmith.ir.expr.formula import identity, index_variables
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Expr, cast, equal, expr, less, select, splat
from tensmith.ir.expr.size import Size, atom_of, ceil_div, estimate, minimum, product, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.accumulator import Accumulator
from tensmith.ir.schedule.lanes import SCALAR, Lanes, across_lanes
from tensmith.ops.reduction import reduce

_USUAL_HELD = 16  # elements of a row in each thread
_MOST_HELD = 32
_MOST_HOLDERS = 512  # a larger block has only 64 registers a thread
_STREAMED_STEPS = 4  # loads in flight
_BUSY_THREADS = 256  # of a multiprocessor. With fewer, a row is worth spreading over more
_SMALLEST_BLOCK = 128


@dataclass(frozen=True)
class _Plan:
    team: int
    steps: int  # vectors that each thread takes at once
    holds: bool  # whether that is the whole row


def row_reduction_kernel(kernel: GpuBuilder) -> None:
    *leading, length = kernel.group.root.shape
    rows, width = product(leading), _vector_width(kernel)
    if isinstance(length, int):
        plan = _plan(kernel, estimate(rows, LARGE), length // width, width)
        threads = plan.team if plan.team > WARP else _SMALLEST_BLOCK
        kernel.launch(ceil_div(rows, threads // plan.team), threads)
        _Row(kernel, plan, width).emit()
        return
    threads = kernel.choices.number("team", 2 * BLOCK_THREADS, BLOCK_THREADS, MOST_THREADS)
    is_long, packed = minimum(length // (WARP * _USUAL_HELD + 1), 1), ceil_div(rows, threads // WARP)
    kernel.launch(packed + is_long * (rows - packed), threads)
    with kernel.b.if_(equal(is_long, 0)):
        _Row(kernel, _Plan(WARP, _USUAL_HELD // width, holds=True), width).emit()
    with kernel.b.else_():
        _Row(kernel, _Plan(threads, _STREAMED_STEPS, holds=False), width).emit()


def _vector_width(kernel: GpuBuilder) -> int:
    root = kernel.group.root
    index = index_variables(root.shape)

    def read(probe: GpuBuilder) -> None:
        with probe.given({x: expr(0, x.dtype) for x in kernel.group.row_reduction if x.op is reduce}):
            for node in kernel.group.row_reduction:
                probe.read(node.inputs[0] if node.op is reduce else root, index, SCALAR)

    itemsize = max(x.dtype.itemsize for x in (root, *kernel.group.operands) if x.size == root.size)
    return aligned_width(kernel.offsets(read), index[-1], root.shape[-1], min(VECTOR_BYTES // itemsize, 8))


def _plan(kernel: GpuBuilder, rows: int, vectors: int, width: int) -> _Plan:
    teams = [1 << power for power in range(MOST_THREADS.bit_length()) if 1 << power < 2 * max(vectors, 1)]
    busy = _BUSY_THREADS * kernel.gpu.multiprocessors

    def suits(team: int) -> bool:
        coalesced = team >= VECTOR_BYTES // 2
        return coalesced and -(-vectors // team) * width <= _USUAL_HELD and team * rows >= busy

    fits = vectors * width <= _MOST_HOLDERS * _MOST_HELD
    likely = [team for team in teams if team <= _MOST_HOLDERS or not fits]
    team = kernel.choices.number("team", next(filter(suits, likely), likely[-1]), *teams[-6:])
    steps = -(-vectors // team)
    holds = steps * width <= (_MOST_HELD if team <= _MOST_HOLDERS else _USUAL_HELD)
    return _Plan(team, steps if holds else min(steps, _STREAMED_STEPS), holds)


class _Row:
    """Threads with no element repeat the last, so that all reach each shuffle, and no load is in a branch."""

    def __init__(self, kernel: GpuBuilder, plan: _Plan, width: int) -> None:
        self._kernel, self._plan, self._width, self._team = kernel, plan, width, Team(kernel, plan.team)
        *leading, length = kernel.group.root.shape
        rows, self._vectors = product(leading), length // width
        row = kernel.block * (kernel.threads // plan.team) + kernel.thread // plan.team
        self._exists = less(row, rows)
        self._row = unflatten(kernel.b.index(minimum(row, rows - 1), "row", rows), leading)
        self._column = variable("column", length)
        self._index = (*self._row, self._column)
        self._trips = 1 if plan.holds else ceil_div(self._vectors, plan.team * plan.steps)
        # Each pass reads with these same lanes, so the builder gives it the values of the passes before.
        self._held = self._steps(0) if plan.holds else []

    def emit(self) -> None:
        kernel, root = self._kernel, self._kernel.group.root
        with kernel.given({}) as values:
            for node in kernel.group.row_reduction:
                if node.op is reduce:
                    values[node] = kernel.b.let(self._reduce(node))
                elif node.shape != root.shape:
                    values[node] = kernel.read(node, (*self._row, 0), SCALAR)
            self._pass(root, self._write)

    def _steps(self, trip: Size) -> list[tuple[Lanes, Expr]]:
        """This thread's vectors, and whether each is in the row."""
        plan, count, steps = self._plan, self._vectors, []
        for step in range(plan.steps):
            wanted = (trip * plan.steps + step) * plan.team + self._team.rank
            taken = self._kernel.b.index(minimum(wanted, count - 1), "vector", count)
            steps.append(
                (Lanes(atom_of(self._column), taken * self._width, self._width), less(wanted, count))
            )
        return steps

    def _pass(self, node: Node, sink: Callable[[Expr, Lanes, Expr], None]) -> None:
        def take(steps: list[tuple[Lanes, Expr]]) -> None:
            values = [self._kernel.read(node, self._index, lanes) for lanes, _ in steps]
            for value, (lanes, inside) in zip(values, steps):
                sink(value, lanes, inside)

        if self._plan.holds:
            take(self._held)
            return
        with self._kernel.b.loop(self._trips, "trip") as trip:
            take(self._steps(trip))

    def _reduce(self, node: Node) -> Expr:
        combiner = node.attributes["combiner"]
        start, terms = identity(combiner, node.dtype.arithmetic), self._trips * self._plan.steps
        total = Accumulator(self._kernel.b, combiner, start, self._width, terms)
        self._pass(node.inputs[0], partial(self._include, total, start))
        return cast(self._team.combine(combiner, across_lanes(combiner, total.result())), node.dtype)

    def _include(self, total: Accumulator, start: Expr, value: Expr, _: Lanes, inside: Expr) -> None:
        total.include(select(inside, splat(cast(value, start.dtype), self._width), start))

    def _write(self, value: Expr, lanes: Lanes, inside: Expr) -> None:
        with self._kernel.b.if_(self._exists & inside):
            self._kernel.write(self._index, value, lanes)
