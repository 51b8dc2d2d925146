"""The routines of `ops/delta_rule.py`. A warp keeps a few columns of a state in its registers.

Each column has a team, whose threads hold a slice of its rows each, and add their sums by shuffles.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tensmith.backends.cuda.gpus import VECTOR_BYTES, WARP
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.operands import SECTOR_BYTES
from tensmith.backends.cuda.kernels.scalars import dot, lanes_of
from tensmith.backends.cuda.kernels.team import across_warp
from tensmith.base.dtypes import float32
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Expr, equal, expr, fma, not_equal, select
from tensmith.ir.expr.size import Size, maximum, minimum, product
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Array, Cell


def delta_rule_kernel(kernel: GpuBuilder, node: Node) -> None:
    b, (pages, q, k, v, decays, rates, starts, sources) = kernel.b, node.inputs
    with _states(kernel, pages, kernel.array(pages), starts, sources) as state, state.each_token() as token:
        key, query, at = state.key(k, token), state.key(q, token), token * v.shape[1] + state.head
        old, decay = [cell.value for cell in state.cells], kernel.array(decays)[at]
        recalled, seen, likeness = (
            across_warp(b, "sum", dot(*pair), state.team) for pair in ((key, old), (query, old), (key, query))
        )
        wanted = kernel.array(v)[at * v.shape[2] + state.column]
        change = b.let(fma(-decay, recalled, wanted) * kernel.array(rates)[at])
        with b.if_(equal(state.first_row, 0)):
            both = kernel.output.shifted(at * 2 * v.shape[2] + state.column)
            both[0], both[v.shape[2]] = fma(likeness, change, seen * decay), change
        state.update(key, change, decay)


def apply_to_pages_kernel(kernel: GpuBuilder, node: Node) -> None:
    """A page is written once, after the last of its tokens."""
    assert kernel.group.in_place
    b, (pages, both, k, decays, starts, sources, targets) = kernel.b, node.inputs
    with _states(kernel, pages, kernel.output, starts, sources) as state, state.each_token() as token:
        at = token * both.shape[1] + state.head
        change = kernel.array(both)[(at * 2 + 1) * both.shape[3] + state.column]
        state.update(state.key(k, token), change, kernel.array(decays)[at])
        page, following = (kernel.array(targets)[each] for each in (token, minimum(token + 1, state.end - 1)))
        with b.if_(equal(token + 1, state.end) | not_equal(page, following)):
            state.store(page)


class _State:
    """A thread's slice of one column. Any rows past the last are zero."""

    def __init__(
        self, kernel: GpuBuilder, pages: Node, memory: Array, place: tuple[Size, Size], tokens: list[Size]
    ) -> None:
        self._kernel, self._b, self._memory = kernel, kernel.b, memory
        self._heads, self._panels, self._depth, self._lanes = static_shape(pages.shape[1:])
        self.team, (self.head, run), (self.first, self.end) = WARP // _columns(pages), place, tokens
        self.column = run * _columns(pages) + kernel.thread % WARP // self.team
        self.cells = [self._b.cell(expr(0, float32), "state") for _ in range(-(-self._depth // self.team))]
        self.first_row = kernel.thread % self.team * len(self.cells)

    def each_token(self) -> AbstractContextManager[Size]:
        return self._b.loop(self.end, "token", begin=self.first)

    def key(self, node: Node, token: Size) -> list[Expr]:
        """Or query. Several heads of values may share one."""
        memory, heads = self._kernel.array(node), node.shape[1]
        start = (token * heads + self.head // (self._heads // heads)) * self._depth
        run = math.gcd(len(self.cells), self._depth, VECTOR_BYTES // float32.itemsize)
        rows = (self.first_row + at for at in range(0, len(self.cells), run))
        runs = [
            select(
                expr(row) < self._depth,
                memory.load(start + minimum(row // run, self._depth // run - 1) * run, run),
                0,
            )
            for row in rows
        ]
        return [lane for each in runs for lane in lanes_of(each)]

    def update(self, key: list[Expr], change: Expr, decay: Expr) -> None:
        for cell, factor in zip(self.cells, key):
            cell.value = fma(factor, change, cell.value * decay)

    def load(self, page: Expr) -> None:
        for cell, element in self._elements(page):
            cell.value = element[0]

    def store(self, page: Expr) -> None:
        for cell, element in self._elements(page):
            element[0] = cell.value

    def _elements(self, page: Expr) -> Iterator[tuple[Cell, Array]]:
        panel = (
            self._b.index(page, "page") * self._heads + self.head
        ) * self._panels + self.column // self._lanes
        column = self._memory.shifted(panel * self._depth * self._lanes + self.column % self._lanes)
        for at, cell in enumerate(self.cells):
            with self._b.if_(expr(row := self.first_row + at) < self._depth):
                yield cell, column.shifted(row * self._lanes)


def _columns(pages: Node) -> int:
    """That a warp takes: a sector of each row."""
    return math.gcd(*static_shape((pages.shape[4], SECTOR_BYTES // float32.itemsize)))


@contextmanager
def _states(kernel: GpuBuilder, pages: Node, memory: Array, starts: Node, sources: Node) -> Iterator[_State]:
    """Give each thread its part of a sequence's state, as it is before the first token."""
    b, runs = kernel.b, pages.shape[2] * pages.shape[4] // _columns(pages)
    shape = maximum(starts.shape[0] - 1, 0), pages.shape[1], runs
    with kernel.each_thread(product(shape), WARP) as task:
        sequence, head, run = unflatten(task, shape)
        tokens = [b.index(kernel.array(starts)[sequence + n], "edge") for n in (0, 1)]
        state = _State(kernel, pages, memory, (head, run), tokens)
        with b.if_((source := kernel.array(sources)[state.first]) >= 0):
            state.load(source)
        yield state
