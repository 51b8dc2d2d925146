"""The gated delta rule for many sequences at once, whose states lie in pages.

A head's state `S` is `[key width, value width]`, and each token does this to it:

    change = rate * (v - decay * S.T @ k)
    S = decay * S + outer(k, change)
    result = S.T @ q

One kernel finds the results and the changes, and leaves the pages alone. Another applies the changes in
place. Both go token by token, so a result has the same bits in any batch. Columns do not interact, so a task
is a panel of them, and the pages are `[pages, heads, panels, key width, panel width]`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tensmith.base.dtypes import float32
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, Expr, expr, fma, select
from tensmith.ir.expr.size import Size, maximum, product
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Array
from tensmith.ops.routine import Loops, routine


def _results_type(pages: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Tensor) -> TensorType:
    return TensorType(float32, (*v.shape[:2], 2, v.shape[2]))


def _flops(pages: Tensor, by_token: Tensor, *_: Tensor) -> Size:
    return 6 * by_token.shape[0] * product(pages.shape[1:])


@routine(_results_type, _flops)
def delta_rule_on_pages(kernel: Loops, node: Node) -> None:
    """Each token's result and change, as `[tokens, heads, 2, value width]`.

    Queries, keys and values are `[tokens, heads, width]`, and several heads of values may share one of keys.
    Sequence `s` has the tokens from `starts[s]` to `starts[s + 1]`. Before token `t`, its state is in the
    page `sources[t]`, or is zero if that is negative.
    """
    b, (pages, q, k, v, decays, rates, starts, sources) = kernel.b, node.inputs
    depth, lanes = static_shape(pages.shape[3:])
    state, zero = kernel.scratch(float32, depth * lanes), Const(0, float32, lanes)
    with _tasks(kernel, pages, k, starts) as task:
        source = b.let(kernel.array(sources)[task.first])
        panel = task.panel(kernel.array(pages), source)
        with b.loop(depth, "row") as row:
            state.store(row * lanes, select(source >= 0, panel.load(row * lanes, lanes), 0))
        change, decay = b.cell(zero, "change"), b.cell(expr(1, float32), "decay")
        with b.loop(task.end, "token", begin=task.first) as token:
            # One pass applies the token before, and multiplies by this one's key and query.
            last = task.key(kernel.array(k), b.index(maximum(token - 1, task.first), "last"))
            key, query = (task.key(kernel.array(each), token) for each in (k, q))
            recalled, seen, likeness = b.cell(zero), b.cell(zero), b.cell(expr(0, float32))
            with b.loop(depth, "row", hot=True) as row:
                values = b.let(fma(last[row], change.value, state.load(row * lanes, lanes) * decay.value))
                state.store(row * lanes, values)
                recalled.value = fma(key[row], values, recalled.value)
                seen.value = fma(query[row], values, seen.value)
                likeness.value = fma(key[row], query[row], likeness.value)
            at = token * task.heads + task.head
            decay.value = kernel.array(decays)[at]
            wanted = kernel.array(v).load(at * v.shape[2] + task.column, lanes)
            change.value = fma(-decay.value, recalled.value, wanted) * kernel.array(rates)[at]
            both = kernel.output.shifted(at * 2 * v.shape[2] + task.column)
            both.store(0, fma(likeness.value, change.value, seen.value * decay.value))
            both.store(v.shape[2], change.value)


@routine(lambda pages, *_: TensorType(pages.dtype, pages.shape), _flops)
def apply_to_pages(kernel: Loops, node: Node) -> None:
    """Takes what `delta_rule_on_pages` gave. The state after token `t` goes to the page `targets[t]`."""
    assert kernel.in_place
    b, (pages, both, k, decays, starts, sources, targets) = kernel.b, node.inputs
    depth, lanes = static_shape(pages.shape[3:])
    with _tasks(kernel, pages, k, starts) as task, b.loop(task.end, "token", begin=task.first) as token:
        at, source = token * task.heads + task.head, b.let(kernel.array(sources)[token])
        old, new = (task.panel(kernel.output, page) for page in (source, kernel.array(targets)[token]))
        key, decay = task.key(kernel.array(k), token), kernel.array(decays)[at]
        change = kernel.array(both).load((at * 2 + 1) * both.shape[3] + task.column, lanes)
        with b.loop(depth, "row", hot=True) as row:
            values = select(source >= 0, old.load(row * lanes, lanes), 0)
            new.store(row * lanes, fma(key[row], change, values * decay))


class _Task(NamedTuple):
    pages: Node
    keys: Node
    first: Size  # token
    end: Size
    head: Size
    number: Size  # of its panel

    @property
    def heads(self) -> Size:
        return self.pages.shape[1]

    @property
    def column(self) -> Size:
        return self.number * self.pages.shape[4]

    def panel(self, memory: Array, page: Expr) -> Array:
        safe = memory.builder.index(select(page >= 0, page, 0), "page")
        number = (safe * self.heads + self.head) * self.pages.shape[2] + self.number
        return memory.shifted(number * product(self.pages.shape[3:]))

    def key(self, memory: Array, token: Size) -> Array:
        _, heads, width = self.keys.shape
        return memory.shifted((token * heads + self.head // (self.heads // heads)) * width)


@contextmanager
def _tasks(kernel: Loops, pages: Node, keys: Node, starts: Node) -> Iterator[_Task]:
    shape = (
        *pages.shape[1:3],
        maximum(starts.shape[0] - 1, 0),
    )  # so every thread has a part of a long prompt
    with kernel.task_loop(product(shape)) as task:
        head, number, sequence = unflatten(task, shape)
        first, end = (kernel.b.index(kernel.array(starts)[sequence + n], "edge") for n in (0, 1))
        yield _Task(pages, keys, first, end, head, number)
