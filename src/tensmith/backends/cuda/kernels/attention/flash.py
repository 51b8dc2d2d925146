"""Flash attention: both products and the softmax between them. A block takes a tile of one group's rows.

    s = q @ k.T                 for each tile of keys within the rows' mask bounds:
    p = softmax(f(s))     ->        fetch v[tile], while s = q @ k[tile].T and the online softmax takes f(s)
    y = p @ v                       fetch k[tile + 1], while o += p @ v[tile]

The logits `f(s)` may be any elementwise formula. Where there are too few tiles of rows to fill the GPU, as in
decoding, several blocks split the keys, and the last to end merges their states in a fixed order.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tensmith.backends.cuda.kernels.attention.mask_bounds import MaskBounds
from tensmith.backends.cuda.kernels.attention.online_softmax import OnlineSoftmax, Parts
from tensmith.backends.cuda.kernels.attention.operands import ALWAYS, Operand, TileCopy, Window
from tensmith.backends.cuda.kernels.attention.pattern import operand_type, softmax_of
from tensmith.backends.cuda.kernels.attention.products import Fragment, RegisterTiles, TensorCores
from tensmith.backends.cuda.kernels.attention.tiling import THREADS, Tiling, choose_tilings, fills
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.instructions import barrier
from tensmith.backends.cuda.kernels.team import Team
from tensmith.base.dtypes import float32, uint8
from tensmith.compiler.kernels.heads import Heads
from tensmith.ir.expr.formula import all_of
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import equal, less, select
from tensmith.ir.expr.size import Size, at_most, atom_of, ceil_div, estimate, maximum, minimum, variable
from tensmith.ir.loop.builder import Array, Cell
from tensmith.ir.schedule.lanes import SCALAR, Lanes

_MOST_SPLITS = 128  # since one thread merges them


def attention_kernel(kernel: GpuBuilder) -> None:
    attention = _Attention(kernel)
    heads, tilings = (
        attention.heads,
        choose_tilings(attention.heads, attention.dtype, kernel.target, kernel.choices),
    )
    first, last = tilings[0], tilings[-1]
    wanted = kernel.choices.number("blocks_per_multiprocessor", 2, 0, 4) * kernel.gpu.multiprocessors
    spare = wanted // maximum(first.tiles(heads), 1)
    splits = maximum(minimum(minimum(ceil_div(heads.keys, first.keys), _MOST_SPLITS), spare), 1)
    blocks, is_tall = first.tiles(heads) * splits, 0 if first is last else fills(last, heads, kernel.target)
    kernel.launch(blocks + is_tall * (last.tiles(heads) - blocks), THREADS)
    memory = kernel.shared_memory(uint8, max(tiling.shared_bytes for tiling in tilings))
    if first is last:
        _Block(attention, first, splits, memory).emit()
        return
    with kernel.b.if_(equal(is_tall, 0)):
        _Block(attention, first, splits, memory).emit()
    with kernel.b.else_():
        _Block(attention, last, 1, memory).emit()


class _Attention:
    """What does not depend on the tiling."""

    def __init__(self, kernel: GpuBuilder) -> None:
        self.kernel, self.heads, self.dtype = kernel, Heads(kernel), operand_type(kernel.group, kernel.target)
        form, heads = softmax_of(kernel.group, self.dtype), self.heads
        assert form is not None
        self.form, self.width, depth = form, estimate(heads.width), estimate(heads.depth)
        self.q = Operand(kernel, heads.q, (heads.groups, heads.rows, depth), heads.query_index, self.dtype)
        self.k = Operand(kernel, heads.k, (heads.groups, heads.keys, depth), heads.key_index, self.dtype)
        self.v = Operand(
            kernel, heads.v, (heads.groups, heads.keys, self.width), heads.value_index, self.dtype
        )


class _Block:
    def __init__(self, attention: _Attention, tiling: Tiling, splits: Size, memory: Array) -> None:
        kernel, heads, b = attention.kernel, attention.heads, attention.kernel.b
        self._attention, self._kernel, self._heads, self._b = attention, kernel, heads, b
        self._tiling, self._states = tiling, memory.view(float32)
        # Keys are split only while that leaves few blocks, so the workspace is small.
        states = minimum(splits - 1, 1) * splits * tiling.tiles(heads) * tiling.rows
        self._workspace = kernel.workspace(float32, states * tiling.state_pitch)
        self._splits = b.index(splits, "splits", low=1)
        self._tile = b.index(kernel.block // self._splits, "tile", tiling.tiles(heads))
        self._split = b.index(kernel.block % self._splits, "split", self._splits)
        down = ceil_div(heads.rows, tiling.rows)
        counts = heads.groups, b.index(down, "down", low=1), tiling.slices
        group, number, across = unflatten(self._tile, counts)
        self._group = b.index(group, "group", heads.groups)
        # Under a causal mask the last rows cost most, so they go first.
        self._top = b.index(down - 1 - number, "number", down) * tiling.rows
        self._left = b.index(across, "slice", tiling.slices) * tiling.width
        self._rows = Window(b, self._top, tiling.rows, 0, heads.rows)
        kind = TensorCores if tiling.dtype.is_half else RegisterTiles
        self._products = kind(b, tiling, kernel.thread, memory)
        self._softmax = OnlineSoftmax(b, self._products)

    def emit(self) -> None:
        attention, b, tiling = self._attention, self._b, self._tiling
        finish_queries = TileCopy(attention.q, self._products.q, self._group).start(self._rows)
        bounds = MaskBounds(self._kernel, self._heads, attention.form.logits, tiling.rows, self._index)
        rows = self._top, minimum(self._top + tiling.rows, self._heads.rows)
        bounds.narrow(attention.q, attention.k, self._group, rows, less(self._splits, 2))
        origin = bounds.first // tiling.keys
        count = ceil_div(bounds.end, tiling.keys) - origin
        if bounds.first != 0:
            count = b.index(select(less(bounds.first, bounds.end), count, 0), "count")
        begin, end = (b.index(origin + count * (self._split + n) // self._splits, "edge") for n in (0, 1))
        finish_keys = self._keys().start(self._window(bounds, begin), less(begin, end))
        finish_queries()
        finish_keys()
        self._attend(bounds, begin, end)
        barrier(b)
        stride, pitch = tiling.rows * tiling.state_pitch, tiling.state_pitch
        own = self._states.shifted(self._products.part * stride)
        self._softmax.store(lambda row: own.shifted(row * pitch), tiling.width, self._kernel.thread)
        barrier(b)
        self._merge(stride, pitch)

    def _index(self, row: Size) -> Index:
        """Rows past the last repeat it."""
        return self._heads.index(self._group, self._rows.nearest(row, self._heads.rows))

    def _keys(self) -> TileCopy:
        return TileCopy(self._attention.k, self._products.k, self._group)

    def _window(self, bounds: MaskBounds, tile: Size) -> Window:
        size = self._tiling.keys
        tile = self._b.index(tile, "tile", ceil_div(self._heads.keys, size))
        return Window(self._b, tile * size, size, bounds.first, bounds.end)

    def _attend(self, bounds: MaskBounds, begin: Size, end: Size) -> None:
        b, products = self._b, self._products
        values = TileCopy(self._attention.v, products.v, self._group, self._left)
        rows = [(index, bounds.of_row(index)) for index in map(self._index, products.rows)]
        with b.loop(end, "tile", begin=begin) as tile:
            window = self._window(bounds, tile)
            barrier(b)
            finish_values = values.start(window)
            logits = self._logits(bounds, rows, window.top, products.score())
            add = products.weigh(*self._softmax.include(logits))
            finish_values()
            barrier(b)
            is_last = at_most(self._heads.keys, self._tiling.keys)
            more = ~ALWAYS if is_last else less(tile + 1, end)
            finish_keys = self._keys().start(self._window(bounds, tile + 1), more)
            add()
            finish_keys()

    def _logits(
        self, bounds: MaskBounds, rows: list[tuple[Index, tuple[Size, Size]]], top: Size, scores: Fragment
    ) -> Fragment:
        kernel, b, keys, size = self._kernel, self._b, self._heads.keys, self._tiling.keys
        assert kernel.group.scores is not None
        whole = Window(b, top, size, 0, keys)
        columns, logits = [whole.nearest(key, keys) for key in self._products.keys], list[list[Cell]]()
        for (index, _), row in zip(rows, scores):
            logits.append([])
            for column, score in zip(columns, row):
                with kernel.given({kernel.group.scores: score}):
                    logits[-1].append(b.cell(kernel.read(bounds.logits, (*index, column), SCALAR), "logit"))
        windows = [Window(b, top, size, *seen) for _, seen in rows]
        with b.if_(~all_of([window.is_whole for window in windows])):
            for window, cells in zip(windows, logits):
                for key, cell in zip(self._products.keys, cells):
                    cell.value = select(window.holds(key), cell.value, -math.inf)
        return [[cell.value for cell in cells] for cells in logits]

    def _merge(self, stride: int, pitch: int) -> None:
        """The warps' states, and then the splits'."""
        b, tiling, splits = self._b, self._tiling, self._splits
        if not at_most(2, splits):
            with b.if_(less(splits, 2)):
                self._finish(self._states, tiling.key_warps, stride, pitch)
        if splits == 1:
            return
        with b.if_(less(1, splits)):
            states = self._workspace.shifted(self._tile * splits * stride)
            with self._each_vector() as (row, column, width):
                parts = Parts(self._states.shifted(row * pitch), tiling.key_warps, stride, tiling.width)
                parts.merge_into(states.shifted(self._split * stride + row * pitch), column, width)
            with self._kernel.last_to_arrive(self._tile, splits):
                self._finish(states, splits, stride, pitch)

    def _finish(self, states: Array, count: Size, stride: int, pitch: int) -> None:
        axis = variable("column", self._attention.width)
        with self._each_vector() as (row, column, width):
            index = (*self._heads.index(self._group, self._b.index(self._top + row, "row")), axis)
            parts = Parts(states.shifted(row * pitch), count, stride, self._tiling.width)
            start = self._b.index((self._left + column) // width, "vector", self._attention.width // width)
            lanes = Lanes(atom_of(axis), start * width, width)
            parts.finish(self._kernel, self._attention.form, index, column, lanes)

    @contextmanager
    def _each_vector(self) -> Iterator[tuple[Size, Size, int]]:
        """Share the tile's results among the threads: a row, a column and a count of columns for each."""
        width = math.gcd(self._attention.width, 4)
        vectors = self._tiling.width // width
        with Team(self._kernel, THREADS).share(self._tiling.rows * vectors) as item:
            row, column = item // vectors, item % vectors * width
            inside = less(self._top + row, self._heads.rows) & less(
                self._left + column, self._attention.width
            )
            with self._b.if_(inside):
                yield row, column, width
