"""The routines of `ops/paged_attention.py`, with the same states and the same fixed segments of keys.

A block takes some rows of one group of one tile. For each segment it does:

    scores = queries @ keys      a thread reads a vector of keys, for its slice of the depth
    weights = softmax(scores)    a warp takes a row
    fresh = weights @ values     a thread reads a vector of columns, for its slice of the keys
    state.merge(fresh)           a warp takes a row, and keeps its state in registers

Keys and values go straight to registers, once for all the rows. Slices meet in shared memory, in an order
that ignores the other rows, so a token's result has the same bits in any batch.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce

from tensmith.backends.cuda.gpus import VECTOR_BYTES, WARP
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.instructions import barrier
from tensmith.backends.cuda.kernels.scalars import lanes_of
from tensmith.backends.cuda.kernels.team import across_warp
from tensmith.base.dtypes import float32, int32
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, Expr, cast, equal, expr, fma, iota, larger, primitive, select
from tensmith.ir.expr.size import Size, ceil_div, maximum, minimum
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import SCALAR, across_lanes
from tensmith.ops.paged_attention import LOWEST, padded_width, softmax_weight
from tensmith.runtime.pages import PAGE, SEGMENT, TILE_TOKENS, Tile

_FLOATS = VECTOR_BYTES // float32.itemsize
_WARPS = 4
_THREADS = _WARPS * WARP
_MOST_ROWS, _MOST_STATE = 16, 2048  # that a block takes, and the floats of their states
_IN_FLIGHT = 16  # vectors that a thread asks for before it waits, if it has few rows
_RESIDENT = 2  # blocks. A third would make threads spill

assert SEGMENT == WARP * _FLOATS == 2 * PAGE  # a warp holds a row of scores, from two pages


def write_pages_kernel(kernel: GpuBuilder, node: Node) -> None:
    """A thread copies a vector. Keys are transposed, so there neighbours take neighbouring tokens."""
    assert kernel.group.in_place
    b, (_, new, slots) = kernel.b, node.inputs
    _, groups, tokens, width = new.shape
    run = math.gcd(*static_shape((width, VECTOR_BYTES // new.dtype.itemsize)))
    runs = width // run
    with kernel.each_thread(new.size // run) as position:
        is_value, group, rest = unflatten(position, (2, groups, tokens * runs))

        def fetch(half: int, token: Size, k: Size) -> tuple[Expr, Array, Size]:
            slot = b.index(kernel.array(slots)[token], "slot")
            page = kernel.output.shifted(((slot // PAGE * groups + group) * 2 + half) * PAGE * width)
            at = ((half * groups + group) * tokens + token) * width + k
            return kernel.array(new).load(at, run), page, slot % PAGE

        with b.if_(equal(is_value, 1)):
            values, page, place = fetch(1, rest // runs, k := rest % runs * run)
            page.store(place * width + k, values)
        with b.else_():
            keys, page, place = fetch(0, rest % tokens, k := rest // tokens * run)
            for at, key in enumerate(lanes_of(keys)):
                page[(k + at) * PAGE + place] = key


def merge_states_kernel(kernel: GpuBuilder, node: Node) -> None:
    """A warp takes a head of a token."""
    b, (states, spans, _, *sinks), width = kernel.b, node.inputs, node.attributes["width"]
    heads, pitch = states.shape[1:]
    with kernel.each_thread(node.shape[0] * heads, WARP) as task:
        (token, head), state = unflatten(task, (node.shape[0], heads)), _State(kernel, width)
        first, end = (b.index(kernel.array(spans)[token + n], "edge") for n in (0, 1))
        with b.loop(end, "state", begin=first) as number:
            other = kernel.array(states).shifted((number * heads + head) * pitch)
            state.merge(other.load, other[padded_width(width)], other[padded_width(width) + 1])
        if sinks:  # last, since a prefilled token's segments come already merged
            state.merge(
                lambda _: Const(0, float32), Const(1, float32), kernel.read(sinks[0], (head,), SCALAR)
            )
        state.store_sums(kernel.output.shifted(task * width), b.let(1 / state.total.value))


def attend_to_pages_kernel(kernel: GpuBuilder, node: Node) -> None:
    _Attention(kernel, node).emit()


class _State:
    """One row's, in a warp's registers. Every lane has the total and the peak, and some of the sums."""

    def __init__(self, kernel: GpuBuilder, width: int) -> None:
        self._b, self._width = kernel.b, width
        self._sums = {
            first + kernel.thread % WARP: self._b.cell(Const(0, float32), "sum")
            for first in range(0, width, WARP)
        }
        self.total, self.peak = (
            self._b.cell(Const(0, float32), "total"),
            self._b.cell(Const(LOWEST, float32), "peak"),
        )

    def merge(self, sums: Callable[[Size], Expr], total: Expr, peak: Expr) -> None:
        """It is exact where either is clear."""
        b, old = self._b, self.peak.value
        self.peak.value = highest = b.let(larger(old, peak))
        keep, take = b.let(softmax_weight(old - highest)), b.let(softmax_weight(peak - highest))
        for column, cell in self._sums.items():
            cell.value = fma(sums(minimum(column, self._width - 1)), take, cell.value * keep)
        self.total.value = fma(total, take, self.total.value * keep)

    def store_sums(self, target: Array, factor: Expr | float = 1) -> None:
        for column, cell in self._sums.items():
            with self._b.if_(expr(column) < self._width):
                target[column] = cell.value * factor


class _Attention:
    """Rows go by token, and then by query head."""

    def __init__(self, kernel: GpuBuilder, node: Node) -> None:
        self._kernel, self._b, self._node = kernel, kernel.b, node
        q, cache, *_ = node.inputs
        self._heads, self._width, self._groups = static_shape((q.shape[0], q.shape[2], cache.shape[1]))
        self._sharing, self._window = self._heads // self._groups, node.attributes["window"]
        self._tallest = max(min(_MOST_STATE // self._width, _MOST_ROWS) // _WARPS, 1) * _WARPS
        self._depth = self._width + -self._width % (_WARPS * _FLOATS)  # of the queries, with zeros
        self._run = math.gcd(self._width, _FLOATS)  # the columns of values that a thread reads
        self._across = max(1 << (self._width // self._run - 1).bit_length(), _THREADS * _FLOATS // SEGMENT)

    def emit(self) -> None:
        kernel, b, (q, _, pages, tiles, _) = self._kernel, self._b, self._node.inputs
        # Tiles of one token leave most parts empty, and those come last.
        grid = (
            ceil_div(minimum(q.shape[1], TILE_TOKENS) * self._sharing, self._tallest),
            tiles.shape[0],
            self._groups,
        )
        kernel.launch(grid[0] * grid[1] * grid[2], _THREADS, _RESIDENT)
        part, number, self._group = (
            b.index(expr(at), "at", n) for at, n in zip(unflatten(kernel.block, grid), grid)
        )
        self._queries = kernel.shared_memory(float32, self._tallest * self._depth)
        self._weights = kernel.shared_memory(float32, self._tallest * SEGMENT)
        self._slices = kernel.shared_memory(
            float32, self._tallest * max(_THREADS * _FLOATS, self._across * self._run)
        )
        fields = kernel.array(tiles).shifted(number * len(Tile))
        self._tile = tile = {field: b.index(fields[field.value], field.name.lower()) for field in Tile}
        self._table = kernel.array(pages).shifted(tile[Tile.TABLE])
        with b.if_(equal(tile[Tile.TOKENS], 1)):
            self._attend(part, self._sharing, min(self._sharing, self._tallest))
        with b.else_():
            self._attend(part, tile[Tile.TOKENS] * self._sharing, self._tallest)

    def _attend(self, part: Size, rows: Size, height: int) -> None:
        b, tile, top = self._b, self._tile, part * height
        with b.if_(expr(top) < rows):
            self._height, count = height, b.index(expr(minimum(rows - top, height)), "count")
            self._load_queries(top, count)
            # Its rows see the keys from `low` up to `high`, and no other is read.
            first_token, last_token = (
                tile[Tile.POSITION] + row // self._sharing for row in (top, top + count - 1)
            )
            low = (
                0
                if self._window is None
                else b.index(expr(maximum(first_token + 1 - self._window, 0)), "low")
            )
            high = b.index(expr(last_token + 1), "high")
            first = b.index(expr(maximum(tile[Tile.FIRST_SEGMENT], low // SEGMENT)), "first")
            end = b.index(
                expr(maximum(minimum(tile[Tile.END_SEGMENT], ceil_div(high, SEGMENT)), first)), "end"
            )
            warp = self._kernel.thread // WARP
            states = {row + warp: _State(self._kernel, self._width) for row in range(0, height, _WARPS)}
            with b.loop(end, "segment", begin=first) as segment:
                start = segment * SEGMENT
                least = b.index(expr(maximum(low - start, 0)), "least", SEGMENT)
                most = b.index(expr(minimum(high - start, SEGMENT) - 1), "most", SEGMENT)
                pages = [self._page((start + key) // PAGE) for key in (least, most)]
                barrier(b)
                self._score(pages)
                barrier(b)
                own = (tile[Tile.POSITION] + (top + row) // self._sharing - start for row in states)
                fresh = [*map(self._softmax, states, own)]
                barrier(b)
                sums = self._weigh(pages, least, most)
                barrier(b)
                for (row, state), (total, peak) in zip(states.items(), fresh):
                    state.merge(sums(minimum(row, height - 1)), total, peak)
            for row, state in states.items():
                with b.if_(expr(row) < count):
                    self._store(top + row, state)

    def _place(self, row: Size) -> tuple[Size, Size]:
        return row // self._sharing, self._group * self._sharing + row % self._sharing

    def _load_queries(self, top: Size, count: Size) -> None:
        """The last row fills any gap."""
        b, q, size = self._b, self._node.inputs[0], self._height * self._depth
        with (
            b.loop(ceil_div(size, _THREADS), "turn") as turn,
            b.if_(expr(at := turn * _THREADS + self._kernel.thread) < size),
        ):
            token, head = self._place(b.index(expr(top + minimum(at // self._depth, count - 1)), "row"))
            source = self._kernel.array(q).shifted(
                (head * q.shape[1] + self._tile[Tile.FIRST_TOKEN] + token) * self._width
            )
            k = at % self._depth
            self._queries[at] = select(expr(k) < self._width, source[minimum(k, self._width - 1)], 0)

    def _store(self, row: Size, state: _State) -> None:
        token, head = self._place(row)
        number = (self._tile[Tile.FIRST_STATE] + token) * self._heads + head
        target = self._kernel.output.shifted(number * self._node.shape[-1])
        state.store_sums(target)
        with self._b.if_(equal(self._kernel.thread % WARP, 0)):
            target[padded_width(self._width)], target[padded_width(self._width) + 1] = (
                state.total.value,
                state.peak.value,
            )

    def _page(self, number: Size) -> Size:
        return self._b.index(self._table[number], "page")

    def _cached(self, pages: list[Size], key: Size, is_value: int) -> Array:
        """The keys or the values of the page that has a key of the segment, if that page is seen."""
        page = self._b.index(select(expr(key) < PAGE, expr(pages[0]), expr(pages[1])), "page")
        start = ((page * self._groups + self._group) * 2 + is_value) * PAGE * self._width
        return self._kernel.array(self._node.inputs[1]).shifted(start)

    def _score(self, pages: list[Size]) -> None:
        """Each warp has a slice of the depth."""
        warp, key = self._kernel.thread // WARP, self._kernel.thread % WARP * _FLOATS
        keys = self._cached(pages, key, 0).shifted(key % PAGE)

        def read(k: Size) -> Expr:
            return keys.load(minimum(k, self._width - 1) * PAGE, _FLOATS)

        sums = self._product(self._queries, self._depth, self._depth, read, _FLOATS, warp, _WARPS)
        for row, total in enumerate(sums):
            self._slices.store((row * _WARPS + warp) * SEGMENT + key, total)

    def _softmax(self, row: Size, own_key: Size) -> tuple[Expr, Expr]:
        """Store a row's weights, and give their total and the peak. Unseen scores may be anything."""
        b, attributes, key = self._b, self._node.attributes, self._kernel.thread % WARP * _FLOATS
        slices = self._slices.shifted(minimum(row, self._height - 1) * _WARPS * SEGMENT + key)
        logits = (
            reduce(operator.add, (slices.load(at * SEGMENT, _FLOATS) for at in range(_WARPS)))
            * attributes["scale"]
        )
        if cap := attributes["cap"]:
            logits = primitive("tanh", logits / cap) * cap
        behind = b.let(cast(expr(own_key - key), int32) - iota(_FLOATS, int32))
        sees = behind >= 0 if self._window is None else (behind >= 0) & (behind < self._window)
        logits = b.let(select(sees, logits, -math.inf))
        peak = across_warp(b, "fmax", larger(across_lanes("fmax", logits), LOWEST))
        self._weights.store(row * SEGMENT + key, weights := b.let(softmax_weight(logits - peak)))
        return across_warp(b, "sum", across_lanes("sum", weights)), peak

    def _weigh(self, pages: list[Size], least: Size, most: Size) -> Callable[[Size], Callable[[Size], Expr]]:
        """Gives what adds up the slices at a row and a column. Unseen keys repeat the nearest seen one."""
        b, across, run = self._b, min(self._across, _THREADS), self._run
        slices, pitch, part = _THREADS // across, self._across * run, self._kernel.thread // across
        with b.loop(self._across // across, "panel") as panel:
            vector = panel * across + self._kernel.thread % across
            column = b.index(expr(minimum(vector, self._width // run - 1)), "column") * run

            def read(wanted: Size) -> Expr:
                key = b.index(expr(minimum(maximum(wanted, least), most)), "key", SEGMENT)
                return self._cached(pages, key, 1).load(key % PAGE * self._width + column, run)

            for row, total in enumerate(
                self._product(self._weights, SEGMENT, most + 1, read, run, part, slices)
            ):
                self._slices.store((row * slices + part) * pitch + vector * run, total)
        return lambda row: (
            lambda column: reduce(
                operator.add, (self._slices[(row * slices + at) * pitch + column] for at in range(slices))
            )
        )

    def _product(
        self,
        left: Array,
        pitch: int,
        depth: Size,
        read: Callable[[Size], Expr],
        lanes: int,
        part: Size,
        slices: int,
    ) -> list[Expr]:
        """Each row's sums over one of `slices` shares of the terms. `left` has zeros from `depth` on."""
        b, steps = self._b, pitch // (slices * _FLOATS)
        most = _IN_FLIGHT // _FLOATS // (1 if self._height <= _WARPS else 2)
        together = next(n for n in range(most, 0, -1) if steps % n == 0)
        cells = [b.cell(Const(0, float32, lanes), "sums") for _ in range(self._height)]
        with b.loop(ceil_div(depth, together * slices * _FLOATS), "step", within=steps // together) as step:
            firsts = [((step * together + at) * slices + part) * _FLOATS for at in range(together)]
            vectors = [[read(first + at) for at in range(_FLOATS)] for first in firsts]
            for first, stored in zip(firsts, vectors):
                rights = [b.let(cast(each, float32)) for each in stored]
                for row, cell in enumerate(cells):
                    for factor, right in zip(lanes_of(left.load(row * pitch + first, _FLOATS)), rights):
                        cell.value = fma(factor, right, cell.value)
        return [cell.value for cell in cells]
