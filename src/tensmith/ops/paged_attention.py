"""Causal attention for many sequences at once, over keys and values that lie in pages.

A cache is `[pages, groups, 2, PAGE * width]`. A page's keys are transposed, so both products have one form:

    for k in range(depth):                      # a key's elements, or a page's keys
        sums[row, :] += left[row, k] * right[k, :]

A row meets its keys a *segment* of pages at a time. Each gives a *state* `(o, l, m)` as in an online softmax,
and the states are merged from first to last. No sum depends on which rows share a tile, or on which task had
a segment, so a token's result has the same bits in any batch, whether it is prefilled or decoded.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tensmith.base.dtypes import float32, int32
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, Expr, cast, equal, expr, fma, iota, larger, primitive, select
from tensmith.ir.expr.size import Size, ceil_div, maximum, minimum, variable
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ir.schedule.lanes import SCALAR, across_lanes, vector_loop
from tensmith.ops.routine import Loops, routine
from tensmith.runtime.pages import PAGE, SEGMENT, TILE_TOKENS, Tile

_LINE = 16  # floats. A state's `o` is padded to whole lines, and `l` and `m` have one more
_TALLEST = 6
LOWEST = float(np.finfo(np.float32).min)
_NEGLIGIBLE = -60  # a weight below its exponential is zero, which keeps slow subnormals out of the products


@routine(lambda cache, new, slots: TensorType(cache.dtype, cache.shape))
def write_pages(kernel: Loops, node: Node) -> None:
    """Store keys and values, `[2, groups, tokens, width]`. A token's slot is `page * PAGE + place`."""
    assert kernel.in_place
    b, (_, new, slots) = kernel.b, node.inputs
    _, groups, tokens, width = new.shape
    with kernel.task_loop(groups * 2) as task, b.loop(tokens, "token") as token:
        (group, is_value), slot = unflatten(task, (groups, 2)), b.index(kernel.array(slots)[token], "slot")
        page = kernel.output.shifted((slot // PAGE * groups * 2 + task) * PAGE * width)
        source = kernel.array(new).shifted(((is_value * groups + group) * tokens + token) * width)
        with b.if_(equal(is_value, 1)):
            _copy(b, source, page.shifted(slot % PAGE * width), width)
        with b.else_():
            column = page.shifted(slot % PAGE)
            with b.if_(equal(token, 0) | equal(slot % _LINE, 0)), b.loop(width, "k") as k:
                b.prefetch(column.address(k * PAGE), 1)  # stores alone would miss one at a time
            run = math.gcd(*static_shape((width, 8)))
            with b.loop(width // run, "run") as number:
                for k in (number * run + at for at in range(run)):
                    column[k * PAGE] = source[k]


def _copy(b: Builder, source: Array, target: Array, count: Size) -> None:
    k = variable("k", count)
    vector_loop(b, k, count, _LINE, lambda lanes: lanes.store(target, k, lanes.load(source, k)))


def padded_width(width: int) -> int:
    return -(-width // _LINE) * _LINE


def _states_type(
    q: Tensor, cache: Tensor, pages: Tensor, tiles: Tensor, states: Tensor, **_: object
) -> TensorType:
    return TensorType(
        float32, (states.shape[0], q.shape[0], padded_width(*static_shape(q.shape[2:])) + _LINE)
    )


def _flops(q: Tensor, cache: Tensor, pages: Tensor, *_: Tensor, **__: object) -> Size:
    return 4 * q.shape[0] * q.shape[1] * q.shape[2] * pages.shape[0] * PAGE


@routine(_states_type, _flops)
def attend_to_pages(kernel: Loops, node: Node) -> None:
    """The states of queries, `[heads, tokens, width]`, that each of some `Tile`s asks for.

    `pages` has the sequences' page tables end to end, and the last operand has a row for each state.
    """
    _Attention(kernel, node).emit()


def _merged_type(states: Tensor, spans: Tensor, tokens: Tensor, *sinks: Tensor, width: int) -> TensorType:
    return TensorType(float32, (tokens.shape[0], states.shape[1] * width))


@routine(_merged_type)
def merge_states(kernel: Loops, node: Node) -> None:
    """Token `t` has the states from `spans[t]` up to `spans[t + 1]`. The third operand has a row for each.

    A fourth gives each head a sink: the logit of one more key, whose value is zero.
    """
    b, (states, spans, _, *sinks), width = kernel.b, node.inputs, node.attributes["width"]
    heads, pitch = states.shape[1:]
    state = _State(b, kernel.scratch(float32, pitch), width)
    with kernel.task_loop(node.shape[0] * heads) as task:
        token, head = unflatten(task, (node.shape[0], heads))
        state.clear()
        first, end = (b.index(kernel.array(spans)[token + n], "edge") for n in (0, 1))
        with b.loop(end, "state", begin=first) as number:
            state.merge(_State(b, kernel.array(states).shifted((number * heads + head) * pitch), width))
        if sinks:  # last, since a prefilled token's segments come already merged
            sink = _State(b, kernel.scratch(float32, pitch), width)
            sink.clear()
            sink.sums[sink.total], sink.sums[sink.peak] = 1, kernel.read(sinks[0], (head,), SCALAR)
            state.merge(sink)
        inverse = b.let(1 / state.sums[state.total])
        for at in range(0, width, _LINE):
            mask = None if at + _LINE <= width else width - at
            kernel.output.store(task * width + at, state.sums.load(at, _LINE) * inverse, mask)


class _State:
    def __init__(self, b: Builder, sums: Array, width: int) -> None:
        self._b, self.sums = b, sums
        self.total, self.peak = padded_width(width), padded_width(width) + 1

    def clear(self) -> None:
        with self._b.loop(self.total // _LINE, "line") as line:
            self.sums.store(line * _LINE, Const(0, float32, _LINE))
        self.sums[self.total], self.sums[self.peak] = 0, LOWEST

    def merge(self, other: "_State") -> None:
        """It is exact where either is clear."""
        b, ours, theirs = self._b, self.sums, other.sums
        old, new = ours[self.peak], theirs[self.peak]
        ours[self.peak] = peak = b.let(larger(old, new))
        keep, take = b.let(softmax_weight(old - peak)), b.let(softmax_weight(new - peak))
        with b.loop(self.total // _LINE, "line") as line:
            at = line * _LINE
            ours.store(at, fma(theirs.load(at, _LINE), take, ours.load(at, _LINE) * keep))
        ours[self.total] = fma(theirs[self.total], take, ours[self.total] * keep)


def softmax_weight(logit: Expr) -> Expr:
    return select(logit < _NEGLIGIBLE, 0, primitive("exp_of_nonpositive", larger(logit, _NEGLIGIBLE)))


class _Attention:
    """A task is one group of one tile. Its rows go by token, and then by query head."""

    def __init__(self, kernel: Loops, node: Node) -> None:
        self._kernel, self._b, self._node = kernel, kernel.b, node
        q, cache, *_ = node.inputs
        self._heads, self._width, self._groups = static_shape((q.shape[0], q.shape[2], cache.shape[1]))
        self._sharing, self._pitch = self._heads // self._groups, padded_width(self._width) + _LINE
        self._lanes = min(max(kernel.target.vector_bytes // float32.itemsize, 1), _LINE)
        self._queries = kernel.scratch(float32, (TILE_TOKENS * self._sharing + _TALLEST) * self._width)
        self._scores = kernel.scratch(float32, _TALLEST * SEGMENT)
        self._fresh = kernel.scratch(float32, _TALLEST * self._pitch)  # the rows' states for one segment

    def emit(self) -> None:
        kernel, b, (q, _, pages, tiles, _) = self._kernel, self._b, self._node.inputs
        with kernel.task_loop(tiles.shape[0] * self._groups) as task:
            self._group, number = unflatten(task, (self._groups, tiles.shape[0]))
            fields = kernel.array(tiles).shifted(number * len(Tile))
            self._tile = tile = {field: b.index(fields[field.value], field.name.lower()) for field in Tile}
            self._table, rows = (
                kernel.array(pages).shifted(tile[Tile.TABLE]),
                tile[Tile.TOKENS] * self._sharing,
            )
            with b.loop(rows + _TALLEST, "row") as row:
                token, head = self._place(b.index(minimum(row, rows - 1), "own"))  # the last fills the gap
                at = (head * q.shape[1] + tile[Tile.FIRST_TOKEN] + token) * self._width
                _copy(b, kernel.array(q).shifted(at), self._queries.shifted(row * self._width), self._width)
            with b.loop(rows, "row") as row:
                self._state(row).clear()
            with b.if_(equal(tile[Tile.TOKENS], 1)):
                self._attend(rows, -(-self._sharing // -(-self._sharing // _TALLEST)), streams=True)
            with b.else_():
                self._attend(rows, _TALLEST, streams=False)

    def _place(self, row: Size) -> tuple[Size, Size]:
        return row // self._sharing, self._group * self._sharing + row % self._sharing

    def _state(self, row: Size) -> _State:
        token, head = self._place(row)
        at = ((self._tile[Tile.FIRST_STATE] + token) * self._heads + head) * self._pitch
        return _State(self._b, self._kernel.output.shifted(at), self._width)

    def _attend(self, rows: Size, height: int, streams: bool) -> None:
        b, tile, window, width = self._b, self._tile, self._node.attributes["window"], self._width
        position, first = tile[Tile.POSITION], tile[Tile.FIRST_SEGMENT]
        if window is not None:
            first = b.index(maximum(first, maximum(position + 1 - window, 0) // SEGMENT), "first")
        end = b.index(maximum(first, tile[Tile.END_SEGMENT]), "end")
        with b.loop(end, "segment", begin=first) as segment, b.loop(ceil_div(rows, height), "part") as part:
            top, start = part * height, segment * SEGMENT
            count = b.index(minimum(rows - top, height), "count")
            seen = position + (top + count - 1) // self._sharing + 1
            keys = b.index(minimum(maximum(seen - start, 0), SEGMENT), "keys")
            for each in range(height):
                self._fresh_state(each).clear()
            with self._each_page(segment, keys) as (at, page):
                ahead = page.shifted(PAGE * width) if streams else None
                left, sums = (self._queries.shifted(top * width), width), (self._scores.shifted(at), SEGMENT)
                self._product(height, left, (page, PAGE), width, sums, False, ahead)
            with b.loop(count, "row") as row:
                self._softmax(row, keys, position + (top + row) // self._sharing - start)
            with self._each_page(segment, keys) as (at, page):
                following = b.index(minimum(start + at + PAGE, seen - 1) // PAGE, "following")
                left, right = (self._scores.shifted(at), SEGMENT), (page.shifted(PAGE * width), width)
                depth, ahead = (
                    b.index(minimum(keys - at, PAGE), "depth"),
                    self._page(following) if streams else None,
                )
                self._product(height, left, right, depth, (self._fresh, self._pitch), True, ahead)
            with b.loop(count, "row") as row:
                self._state(top + row).merge(self._fresh_state(row))

    def _fresh_state(self, row: Size) -> _State:
        return _State(self._b, self._fresh.shifted(row * self._pitch), self._width)

    def _page(self, number: Size) -> Array:
        page = self._b.index(self._table[number], "page")
        cache = self._kernel.array(self._node.inputs[1])
        return cache.shifted((page * self._groups + self._group) * 2 * PAGE * self._width)

    @contextmanager
    def _each_page(self, segment: Size, keys: Size) -> Iterator[tuple[Size, Array]]:
        with self._b.loop(ceil_div(keys, PAGE), "nth") as nth:
            yield nth * PAGE, self._page(segment * (SEGMENT // PAGE) + nth)

    def _softmax(self, row: Size, keys: Size, own_key: Size) -> None:
        """Turn a row's scores into weights. Those of keys that it does not see may be anything until then."""
        b, attributes, state = self._b, self._node.attributes, self._fresh_state(row)
        scores, last = self._scores.shifted(row * SEGMENT), b.let(cast(expr(own_key), int32))
        peaks, totals = (
            b.cell(Const(LOWEST, float32, _LINE), "peaks"),
            b.cell(Const(0, float32, _LINE), "totals"),
        )
        with b.loop(ceil_div(keys, _LINE), "line") as line:
            logits = scores.load(line * _LINE, _LINE) * attributes["scale"]
            if cap := attributes["cap"]:
                logits = primitive("tanh", logits / cap) * cap
            behind = b.let(last - cast(expr(line * _LINE), int32) - iota(_LINE, int32))
            sees = (
                behind >= 0
                if attributes["window"] is None
                else (behind >= 0) & (behind < attributes["window"])
            )
            scores.store(line * _LINE, logits := b.let(select(sees, logits, -math.inf)))
            peaks.value = larger(peaks.value, logits)
        state.sums[state.peak] = peak = b.let(across_lanes("fmax", peaks.value))
        with b.loop(ceil_div(keys, _LINE), "line") as line:
            scores.store(
                line * _LINE, weights := b.let(softmax_weight(scores.load(line * _LINE, _LINE) - peak))
            )
            totals.value += weights
        state.sums[state.total] = across_lanes("sum", totals.value)

    def _product(
        self,
        height: int,
        left: tuple[Array, int],
        right: tuple[Array, int],
        depth: Size,
        sums: tuple[Array, int],
        adds: bool,
        ahead: Array | None,
    ) -> None:
        """Each matrix comes with its pitch. `ahead` is as large as `right`, and is prefetched meanwhile."""
        b, lanes, columns = self._b, self._lanes, right[1]
        fitting = max((self._kernel.target.vector_registers - 2) // (height + 1), 1)
        span = min(1 << fitting.bit_length() - 1, 8) * lanes

        def panel(first: Size, count: int) -> None:
            offsets, zero = range(0, count, lanes), Const(0, float32, lanes)
            cells = {
                (row, at): b.cell(sums[0].load(row * sums[1] + first + at, lanes) if adds else zero, "sum")
                for row in range(height)
                for at in offsets
            }
            with b.loop(depth, "k", hot=True) as k:
                start = k * columns + first
                for at in range(0, count, 64 // right[0].dtype.itemsize) if ahead else ():
                    b.prefetch((ahead or right[0]).address(start + at), 2)
                loaded = {
                    at: right[0].load(start + at, lanes, None if at + lanes <= count else count - at)
                    for at in offsets
                }
                vectors = {at: b.let(cast(vector, float32)) for at, vector in loaded.items()}
                for row in range(height):
                    factor = left[0][row * left[1] + k]
                    for at, vector in vectors.items():
                        cells[row, at].value = fma(factor, vector, cells[row, at].value)
            for (row, at), cell in cells.items():
                sums[0].store(row * sums[1] + first + at, cell.value)

        if columns >= span:
            with b.loop(columns // span, "panel") as number:
                panel(number * span, span)
        if columns % span:
            panel(columns - columns % span, columns % span)
