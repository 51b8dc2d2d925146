"""Running totals, and the compaction that is built on them.

A team of threads walks along each *chunk* of a line. Where there are too few lines to fill the GPU, an
earlier launch finds the totals of all chunks but the last, and each team starts from those before its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tensmith.backends.cuda.gpus import WARP, Gpu
from tensmith.backends.cuda.kernels.builder import BLOCK_THREADS, LARGE, GpuBuilder
from tensmith.backends.cuda.kernels.instructions import barrier, shuffle_lanes
from tensmith.backends.cuda.kernels.routines import gpu_routine
from tensmith.base.dtypes import DType, float64, int64
from tensmith.ir.expr.formula import Tensor, combine, identity
from tensmith.ir.expr.index import Index, Shape, flatten, unflatten
from tensmith.ir.expr.scalar import Expr, cast, equal, less, not_equal, select
from tensmith.ir.expr.size import Size, ceil_div, estimate, maximum, minimum, product, round_up
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.accumulator import is_long_sum
from tensmith.ir.schedule.lanes import SCALAR
from tensmith.ops.ordering import Accumulation
from tensmith.ops.transcendental import log_add_exp

_ITEMS = 4  # neighbours that a thread takes at once
_SHORT_LINE = 16  # which one thread walks
_FEWEST_TRIPS = 16  # in a chunk, to pay for the second launch
_MOST_CHUNKS = 256
_BUSY_THREADS = 1024  # of a multiprocessor


@dataclass(frozen=True)
class Lines:
    """The lines of a tensor along `axis`, and how they are combined."""

    shape: Shape
    axis: int
    dtype: DType
    combiner: Accumulation

    @property
    def length(self) -> Size:
        return self.shape[self.axis]

    @property
    def wide(self) -> DType:
        """The type of the totals, as on the CPU."""
        dtype = int64 if self.dtype.kind == "bool" else self.dtype.arithmetic
        is_long = self.combiner == "log_sum_exp" or is_long_sum(self.combiner, dtype, self.length)
        return float64 if is_long else dtype

    @property
    def regroups(self) -> bool:
        """Not a product of floats: after a zero, a later part that overflows would make NaN."""
        return not (self.combiner == "prod" and self.dtype.is_float)

    @property
    def team(self) -> int:
        """Unless a line lies along memory, neighbouring threads take neighbouring lines."""
        length, lies_along = estimate(self.length, LARGE), product(self.shape[self.axis + 1 :]) == 1
        if not (self.regroups and lies_along) or length <= _SHORT_LINE:
            return 1
        return WARP if length < BLOCK_THREADS * _ITEMS else BLOCK_THREADS

    def chunks(self, gpu: Gpu) -> Size:
        threads = product(self.with_axis(self.team))
        spare = minimum(_BUSY_THREADS * gpu.multiprocessors // maximum(threads, 1), _MOST_CHUNKS)
        most = self.length // (self.team * _ITEMS * _FEWEST_TRIPS)
        return maximum(minimum(spare, most), 1) if self.regroups else 1

    def with_axis(self, extent: Size) -> Shape:
        return (*self.shape[: self.axis], extent, *self.shape[self.axis + 1 :])


def _totals_type(x: Tensor, *, lines: Lines, chunks: Size) -> TensorType:
    return TensorType(lines.wide, lines.with_axis(chunks - 1))


@gpu_routine(_totals_type)
def chunk_totals(kernel: GpuBuilder, node: Node) -> None:
    lines: Lines = node.attributes["lines"]
    with kernel.each_thread(node.size, lines.team) as position:
        walk = _Walk(kernel, lines, unflatten(position, node.shape))
        total = walk.total(node.inputs[0], *walk.chunk(node.shape[lines.axis] + 1))
        with kernel.b.if_(equal(walk.rank, 0)):
            kernel.output[position] = total


@gpu_routine(lambda x, *totals, lines: TensorType(x.dtype, x.shape))
def scan_chunks(kernel: GpuBuilder, node: Node) -> None:
    def write(index: Index, term: Expr, total: Expr) -> None:
        kernel.output[flatten(index, node.shape)] = cast(total, node.dtype)

    _scan(kernel, node, write)


@gpu_routine(lambda mask, *totals, lines, count: TensorType(int64, (count,)))
def compact_chunks(kernel: GpuBuilder, node: Node) -> None:
    def write(index: Index, term: Expr, total: Expr) -> None:
        with kernel.b.if_(not_equal(term, 0) & (total <= node.size)):
            kernel.output[total - 1] = index[0]

    _scan(kernel, node, write)


def _scan(kernel: GpuBuilder, node: Node, sink: Callable[[Index, Expr, Expr], None]) -> None:
    lines: Lines = node.attributes["lines"]
    x, *totals = node.inputs
    shape = lines.with_axis(chunks := totals[0].shape[lines.axis] + 1 if totals else 1)
    with kernel.each_thread(product(shape), lines.team) as position:
        walk = _Walk(kernel, lines, index := unflatten(position, shape))
        before = walk.total(totals[0], 0, index[lines.axis]) if totals else walk.start
        walk.scan(x, *walk.chunk(chunks), before, sink)


class _Walk:
    """A team's way along one line. `index` has the number of its chunk on the axis."""

    def __init__(self, kernel: GpuBuilder, lines: Lines, index: Index) -> None:
        self._kernel, self._b, self._lines, self._index = kernel, kernel.b, lines, index
        self._team, self.rank, combiner = lines.team, kernel.thread % lines.team, lines.combiner
        self._join = log_add_exp if combiner == "log_sum_exp" else partial(combine, combiner)
        self.start = identity("max" if combiner == "log_sum_exp" else combiner, lines.wide)

    def chunk(self, chunks: Size) -> tuple[Size, Size]:
        b, length = self._b, self._lines.length
        if chunks == 1:
            return 0, length
        each = b.index(round_up(ceil_div(length, chunks), self._team * _ITEMS), "each")
        first = b.index(minimum(self._index[self._lines.axis] * each, length), "first")
        return first, b.index(minimum(first + each, length), "end")

    def total(self, x: Node, first: Size, end: Size) -> Expr:
        b, total = self._b, self._b.cell(self.start, "total")
        with b.loop(ceil_div(end - first, self._team * _ITEMS), "trip") as trip:
            for item in range(_ITEMS):
                term = self._term(x, first + (trip * _ITEMS + item) * self._team + self.rank, end)[1]
                total.value = self._join(total.value, term)
        return self._across(total.value)[1]

    def scan(
        self, x: Node, first: Size, end: Size, before: Expr, sink: Callable[[Index, Expr, Expr], None]
    ) -> None:
        """Give `sink` each element's index, the element, and the total up to it."""
        b, carried = self._b, self._b.cell(before, "carried")
        with b.loop(ceil_div(end - first, self._team * _ITEMS), "trip") as trip:
            places = [first + (trip * self._team + self.rank) * _ITEMS + item for item in range(_ITEMS)]
            terms, running = [self._term(x, place, end) for place in places], carried.value
            if self._team > 1:
                own = self.start
                for _, term in terms:
                    own = self._join(own, term)
                earlier, whole = self._across(b.let(own))
                running, carried.value = self._join(running, earlier), self._join(running, whole)
            for place, (index, term) in zip(places, terms):
                running = b.let(self._join(running, term))
                with b.if_(less(place, end)):
                    sink(index, term, running)
            if self._team == 1:
                carried.value = running

    def _term(self, x: Node, place: Size, end: Size) -> tuple[Index, Expr]:
        axis = self._lines.axis
        nearest = self._b.index(minimum(place, end - 1), "at", x.shape[axis])
        index = (*self._index[:axis], nearest, *self._index[axis + 1 :])
        term = cast(self._kernel.read(x, index, SCALAR), self.start.dtype)
        return index, self._b.let(select(less(place, end), term, self.start))

    def _across(self, value: Expr) -> tuple[Expr, Expr]:
        """The total of the threads before this one, and that of the whole team."""
        b, lane, warps = self._b, self.rank % WARP, self._team // WARP
        if self._team == 1:
            return self.start, value
        value = self._up_to(value, lane, WARP)
        earlier = select(less(0, lane), shuffle_lanes(b, "up", value, 1), self.start)
        if warps == 1:
            return earlier, shuffle_lanes(b, "idx", value, WARP - 1)
        totals, warp = self._kernel.shared_memory(value.dtype, warps), self.rank // WARP
        with b.if_(equal(lane, WARP - 1)):
            totals[warp] = value
        barrier(b)
        value = totals[lane % warps]
        barrier(b)  # the next trip writes them again
        value = self._up_to(value, lane, warps)
        before = select(less(0, warp), shuffle_lanes(b, "idx", value, maximum(warp - 1, 0)), self.start)
        return self._join(before, earlier), shuffle_lanes(b, "idx", value, warps - 1)

    def _up_to(self, value: Expr, lane: Size, lanes: int) -> Expr:
        """Each of the warp's first `lanes` gets the total up to itself."""
        for distance in (1 << power for power in range(lanes.bit_length() - 1)):
            joined = self._join(shuffle_lanes(self._b, "up", value, distance), value)
            value = self._b.let(select(less(lane, distance), value, joined))
        return value
