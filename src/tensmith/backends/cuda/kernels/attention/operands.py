"""Brings tiles of the queries, keys and values into shared memory, while the block computes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tensmith.backends.cuda.gpus import VECTOR_BYTES, WARP
from tensmith.backends.cuda.kernels.alignment import aligned_width
from tensmith.backends.cuda.kernels.attention.pattern import is_widening
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.tensor_cores import (
    SwizzledTile,
    commit_copies,
    copy_async,
    wait_for_copies,
)
from tensmith.base.dtypes import DType, boolean, int32, int64, uint32
from tensmith.compiler.fusion.group import is_view, read_index
from tensmith.ir.expr.formula import index_variables
from tensmith.ir.expr.index import Index, flatten
from tensmith.ir.expr.scalar import Const, Expr, bitcast, cast, expr, larger, less, select, smaller, splat
from tensmith.ir.expr.size import Size, at_most, atom_of, minimum, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Builder
from tensmith.ir.schedule.lanes import SCALAR, Lanes

ALWAYS = Const(True, boolean)

_MOST_STAGED = 64  # numbers that wait in a thread's registers
_MOST_UNROLLED = 16  # loads
_RUN = 8  # rows that neighbouring threads take, where it is rows that are neighbours in memory


class Window:
    """The part from `first` up to `end` of the `size` places that start at `top`. It is tested in 32 bits."""

    def __init__(self, b: Builder, top: Size, size: int, first: Size, end: Size) -> None:
        def place(edge: Size) -> Expr:
            return b.let(cast(smaller(larger(edge - top, 0), size), int32))

        self._b, self.top, self._size = b, top, size
        self._first = None if at_most(first, top) else place(first)
        self._end = None if at_most(top + size, end) else place(end)

    @property
    def is_whole(self) -> Expr:
        return self.holds(0) & self.holds(self._size - 1)

    def holds(self, place: Size) -> Expr:
        at = expr(place, int32)
        after = ALWAYS if self._first is None else self._first <= at
        return after if self._end is None else after & (at < self._end)

    def nearest(self, place: Size, extent: Size) -> Size:
        """The position, below `extent`, of the nearest place that it holds."""
        if self._first is None and self._end is None:
            return self.top + place
        at = expr(place, int32)
        at = at if self._first is None else larger(at, self._first)
        at = at if self._end is None else smaller(at, self._end - 1)
        return self._b.index(cast(bitcast(at, uint32), int64) + self.top, "nearest", extent)


@dataclass(frozen=True)
class Operand:
    """A matrix for each group, with a row for each query or key, that is to be multiplied as `dtype`."""

    kernel: GpuBuilder
    node: Node
    shape: tuple[Size, Size, int]  # groups, rows and columns
    index: Callable[[Size, Size, Size], Index]
    dtype: DType

    @cached_property
    def width(self) -> int:
        """Of each load."""
        offsets, (_, _, column) = self._accesses
        itemsize = max(self.dtype.itemsize, self._origin((0, 0, 0))[0].dtype.itemsize)
        return aligned_width(offsets, column, self.shape[2], VECTOR_BYTES // itemsize)

    @cached_property
    def lies_across(self) -> bool:
        """Whether it is the numbers of a column that are neighbours in memory."""
        offsets, (_, *axes) = self._accesses
        down, along = (
            not isinstance(axis, int) and all(map(Lanes.covering(axis, 4).is_contiguous, offsets))
            for axis in axes
        )
        return down and not along

    @cached_property
    def is_plain(self) -> bool:
        """Whether memory holds it just as the tile does, so that it can be copied asynchronously."""
        node = self._origin((0, 0, 0))[0]
        stored = node not in self.kernel.group.members and not self.kernel.is_weight(node)
        return stored and node.dtype is self.dtype and self.width * node.dtype.itemsize >= 4

    def read(self, group: Size, row: Size, column: Size) -> Expr:
        """A vector."""
        axis = variable("column", self.shape[2])
        lanes = Lanes(atom_of(axis), column, self.width)
        return splat(self.kernel.read(self.node, self.index(group, row, axis), lanes), self.width)

    def address(self, group: Size, row: Size, column: Size) -> Expr:
        node, index = self._origin((group, row, column))
        return self.kernel.array(node).address(flatten(index, node.shape))

    @cached_property
    def _accesses(self) -> tuple[list[Size], Index]:
        place = index_variables(self.shape)
        return self.kernel.offsets(lambda probe: probe.read(self.node, self.index(*place), SCALAR)), place

    def _origin(self, place: Index) -> tuple[Node, Index]:
        node, index = self.node, self.index(*place)
        while node in self.kernel.group.members and (is_view(node) or is_widening(node)):
            node, index = node.inputs[0], read_index(node, node.definition.reads[0], index)
        return node, index


class TileCopy:
    """The block's copy of one group's columns from `left` on. What is outside the operand becomes zeros."""

    def __init__(self, operand: Operand, tile: SwizzledTile, group: Size, left: Size = 0) -> None:
        self._operand, self._tile, self._group, self._left = operand, tile, group, left
        self._b, self._threads = operand.kernel.b, operand.kernel.threads
        self._items = tile.rows * tile.columns // operand.width
        self._steps = -(-self._items // self._threads)

    def start(self, rows: Window, wanted: Expr = ALWAYS) -> Callable[[], None]:
        """Start to fetch, and give the function that finishes. Other threads' parts then need a barrier."""
        b, operand = self._b, self._operand
        if operand.is_plain:
            with b.if_(wanted):
                self._each(lambda item: self._copy(rows, item))
            commit_copies(b)
            return lambda: wait_for_copies(b)
        if self._steps > _MOST_UNROLLED or self._steps * operand.width > _MOST_STAGED:
            with b.if_(wanted):
                self._each(lambda item: self._store(rows, item, self._load(rows, item)))
            return lambda: None
        zero = Const(0, operand.node.dtype, operand.width)
        staged = {self._item(step): b.cell(zero, "staged") for step in range(self._steps)}
        with b.if_(wanted):
            for item, cell in staged.items():
                cell.value = self._load(rows, minimum(item, self._items - 1))

        def finish() -> None:
            with b.if_(wanted):
                for item, cell in staged.items():
                    with b.if_(less(item, self._items)):
                        self._store(rows, item, cell.value)

        return finish

    def _item(self, step: Size) -> Size:
        return step * self._threads + self._operand.kernel.thread

    def _each(self, body: Callable[[Size], None]) -> None:
        unrolled = self._steps if self._steps <= _MOST_UNROLLED else 4
        with self._b.loop(-(-self._steps // unrolled), "trip") as trip:
            for item in (self._item(trip * unrolled + step) for step in range(unrolled)):
                with self._b.if_(less(item, self._items)):
                    body(item)

    def _place(self, item: Size) -> tuple[Size, Size]:
        """Neighbouring threads are neighbours in global memory, and in different banks."""
        tile, width = self._tile, self._operand.width
        if self._operand.lies_across and tile.rows % _RUN == 0:
            runs, square = tile.rows // _RUN, item // WARP
            return square % runs * _RUN + item % _RUN, square // runs * (WARP // _RUN) + item % WARP // _RUN
        return item // (tile.columns // width), item % (tile.columns // width) * width

    def _exists(self, rows: Window, row: Size, column: Size) -> Expr:
        return rows.holds(row) & less(self._left + column, self._operand.shape[2])

    def _copy(self, rows: Window, item: Size) -> None:
        (row, column), operand = self._place(item), self._operand
        source = operand.address(self._group, rows.top + row, self._left + column)
        exists, size = self._exists(rows, row, column), operand.width * operand.dtype.itemsize
        copy_async(self._b, self._tile.address(row, column), source, exists, size)

    def _load(self, rows: Window, item: Size) -> Expr:
        """Nothing outside the window is read, since an index that leads there may be garbage."""
        (row, column), (_, height, columns), width = (
            self._place(item),
            self._operand.shape,
            self._operand.width,
        )
        vector = minimum((self._left + column) // width, columns // width - 1)
        return self._operand.read(self._group, rows.nearest(row, height), vector * width)

    def _store(self, rows: Window, item: Size, value: Expr) -> None:
        row, column = self._place(item)
        value = select(self._exists(rows, row, column), value, 0)
        self._tile.at(row, column).store(0, cast(value, self._operand.dtype))
