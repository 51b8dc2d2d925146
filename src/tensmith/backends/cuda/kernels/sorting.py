"""Stable sorting and top-k along the last axis, as a merge sort with a launch for each level.

A block sorts each tile of a row with a bitonic network in shared memory. Each later level merges several such
*runs* at once: an element finds its place by a binary search in each of the others. Runs hold positions in
the row, lie end to end, and keep only their best `count`.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tensmith.backends.cuda.gpus import WARP
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.instructions import barrier
from tensmith.backends.cuda.kernels.routines import gpu_routine
from tensmith.base.dtypes import int32, int64
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.index import Index, flatten, unflatten
from tensmith.ir.expr.scalar import Const, Expr, Operand, cast, equal, expr, less, not_equal, select
from tensmith.ir.expr.size import Size, ceil_div, maximum, minimum, product
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Builder
from tensmith.ir.schedule.lanes import SCALAR
from tensmith.ops.sorting import sort_key

TILE = 2048  # elements: a pair for each thread of the largest block

_FEWEST_IN_BLOCK = 8 * WARP  # elements, of several rows if they are short


@dataclass(frozen=True)
class Runs:
    """One for each `span` elements of a row of `extent`."""

    extent: Size
    span: Size
    count: Size

    @property
    def number(self) -> Size:
        return ceil_div(self.extent, maximum(self.span, 1))

    @property
    def pitch(self) -> Size:
        """The length of all but the last."""
        return minimum(self.span, self.count)

    @property
    def size(self) -> Size:
        if self.span == self.extent:
            return self.count
        return self.extent // self.span * self.pitch + minimum(self.extent % self.span, self.count)


def _runs_type(x: Tensor, *earlier: Tensor, runs: Runs, descending: bool, **_: Runs) -> TensorType:
    return TensorType(int64, (*x.shape[:-1], runs.size))


@gpu_routine(_runs_type)
def sort_tiles(kernel: GpuBuilder, node: Node) -> None:
    b, (x,), runs = kernel.b, node.inputs, node.attributes["runs"]
    side = 1 << max(runs.span - 1, 1).bit_length() if isinstance(runs.span, int) else TILE
    number, together = 1 if runs.span == runs.extent else runs.number, max(_FEWEST_IN_BLOCK // side, 1)
    tiles, half = product(x.shape[:-1]) * number, side // 2
    block, thread = kernel.launch(ceil_div(tiles, together), together * half)
    tile, pair = block * together + thread // half, thread % half
    row, run = (b.index(at, "at") for at in unflatten(minimum(tile, tiles - 1), (tiles // number, number)))
    index, first = unflatten(row, x.shape[:-1]), run * runs.span
    length = runs.extent if number == 1 else b.index(minimum(runs.extent - first, runs.span), "length")
    own = [(at, b.index(minimum(at, length - 1), "at")) for at in (pair, pair + half)]
    found = [_key(kernel, node, index, first + nearest) for _, nearest in own]
    keys, places = (
        kernel.shared_memory(dtype, together * side).shifted(thread // half * side)
        for dtype in (found[0].dtype, int32)
    )
    for (at, _), key in zip(own, found):
        keys[at], places[at] = key, at

    def order(low: Expr, high: Expr) -> None:
        x, y, p, q = keys[low], keys[high], places[low], places[high]
        with b.if_((y < x) | (equal(x, y) & (q < p))):
            keys[low], keys[high], places[low], places[high] = y, x, q, p

    _bitonic_network(b, expr(pair, int32), expr(length, int32), order)
    barrier(b)
    for at, _ in own:
        with b.if_(less(tile, tiles) & less(at, minimum(length, runs.count))):
            kernel.output[row * runs.size + run * runs.pitch + at] = cast(places[at], int64) + first


def _bitonic_network(b: Builder, pair: Expr, length: Expr, order: Callable[[Expr, Expr], None]) -> None:
    """Every comparison puts the smaller first, so the places from `length` on need no padding."""
    size, stride = b.cell(Const(1, int32), "size"), b.cell(Const(0, int32), "stride")
    with b.forever():
        with b.if_(size.value >= length):
            b.break_()
        stride.value = size.value
        with b.forever():
            barrier(b)
            step = stride.value
            low = b.let(2 * pair - (pair & step - 1))
            high = b.let(low ^ select(equal(step, size.value), 2 * step - 1, step))
            with b.if_(high < length):
                order(low, high)
            stride.value = step >> 1
            with b.if_(equal(step, 1)):
                b.break_()
        size.value *= 2


@gpu_routine(_runs_type)
def merge_runs(kernel: GpuBuilder, node: Node) -> None:
    """Each thread moves one element. Of equal keys, those of earlier runs go first."""
    b, (x, positions), old, new = kernel.b, node.inputs, node.attributes["old"], node.attributes["runs"]
    merged = old.number if new.span == new.extent else new.span // old.span
    with kernel.each_thread(positions.size) as item:
        *index, at = (
            b.index(each, "at", n) for each, n in zip(unflatten(item, positions.shape), positions.shape)
        )

        def position_at(at: Operand) -> Size:
            return b.index(kernel.read(positions, (*index, b.index(at, "at", old.size)), SCALAR), "position")

        position, run = position_at(at), b.index(at // old.pitch, "run")
        group = 0 if new.span == new.extent else b.index(run // merged, "group")
        key, place = _key(kernel, node, tuple(index), position), b.cell(expr(at % old.pitch), "place")
        with b.loop(minimum((group + 1) * merged, old.number), "other", begin=group * merged) as other:
            with b.if_(place.value >= new.count):
                b.break_()

            def goes_before(at: Expr) -> Expr:
                theirs = _key(kernel, node, tuple(index), position_at(at))
                return select(less(other, run), theirs <= key, theirs < key)

            with b.if_(not_equal(other, run)):
                first = other * old.pitch
                place.value += (
                    partition_point(b, first, minimum(first + old.pitch, old.size), goes_before) - first
                )
        with b.if_(place.value < new.count):
            kernel.output[place.value + flatten(index, x.shape[:-1]) * new.size + group * new.pitch] = (
                position
            )


def partition_point(b: Builder, first: Size, end: Size, holds: Callable[[Expr], Expr]) -> Expr:
    """The first place at which `holds` does not, given that it holds only before there."""
    low, high = b.cell(expr(first), "low"), b.cell(expr(end), "high")
    with b.forever():
        with b.if_(low.value >= high.value):
            b.break_()
        middle = b.let(low.value + high.value >> 1)
        below = b.let(holds(middle))
        low.value, high.value = select(below, middle + 1, low.value), select(below, high.value, middle)
    return low.value


def _key(kernel: GpuBuilder, node: Node, row: Index, position: Size) -> Expr:
    x = node.inputs[0]
    value = kernel.read(x, (*row, kernel.b.index(position, "position", x.shape[-1])), SCALAR)
    return kernel.b.let(sort_key(value, node.attributes["descending"]))
