"""Lets the body of a branch or a loop be written as ordinary code that uses the values around it.

A body is drafted first. Whatever it reads that is older than itself then becomes one of its inputs.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tensmith.ir.expr.index import Index
from tensmith.ir.expr.size import Check, Size, at_most
from tensmith.ir.graph import control
from tensmith.ir.graph.evaluate import is_foldable
from tensmith.ir.graph.graph import Graph, trace
from tensmith.ir.graph.node import Node, next_serial, placed, require

_current: ContextVar[Block | None] = ContextVar("block", default=None)


class Block:
    """What is gathered while one graph is built, inside the block that is open now."""

    def __init__(self) -> None:
        outer = _current.get()
        self.start = next_serial()
        self.kept: list[Node] = []
        self.checks: list[Check] = []
        # The symbols that elements of tensors have been given, so that one that is read twice has only one.
        self.sizes: ChainMap[tuple[Node, Index], Size] = outer.sizes.new_child() if outer else ChainMap()
        self._recipes: dict[Node, bool] = outer._recipes if outer else {}

    @contextmanager
    def open(self) -> Iterator[Block]:
        token = _current.set(self)
        try:
            with control.recording(self.kept):
                yield self
        finally:
            _current.reset(token)

    def is_recipe(self, root: Node) -> bool:
        """Whether `root` can be computed at compile time."""
        known, stack = self._recipes, [root]
        while root not in known:
            node = stack[-1]
            if not is_foldable(node) or any(known.get(operand) is False for operand in node.inputs):
                known[stack.pop()] = False
            elif waiting := [operand for operand in node.inputs if operand not in known]:
                stack += waiting
            else:
                known[stack.pop()] = True
        return known[root]

    def adopt(self, inner: Block) -> None:
        """Make the nodes of `inner` part of this graph."""
        self.kept += inner.kept
        self.checks += inner.checks

    def captures(self, result: Node) -> list[Node]:
        """The values from outside that this block needs as inputs."""
        return [node for node in self._reach(result) if node.serial < self.start and not self.is_recipe(node)]

    def close(self, result: Node, inputs: Sequence[Node], given: Mapping[Node, Node]) -> Graph:
        """The block as a body. `given` replaces its captures and its stand-ins with values of `inputs`."""
        new = dict(given)
        for node in self._reach(result):
            if node not in new:
                shared = node.serial < self.start or node.op is None
                new[node] = node if shared else node.with_inputs(tuple(new[each] for each in node.inputs))
        return trace(inputs, {"result": new[result]}, self.checks, [new[node] for node in self.kept])

    def _reach(self, result: Node) -> list[Node]:
        return made_since(self.start, (result, *self.kept))


def made_since(start: int, roots: Iterable[Node]) -> list[Node]:
    """In order, the nodes behind `roots` from the serial `start` on, and the older ones that those read."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        if (node := stack.pop()).serial >= start:
            stack += set(node.inputs) - seen
            seen.update(node.inputs)
    return sorted(seen, key=lambda node: node.serial)


def current_block() -> Block:
    block = _current.get()
    assert block is not None, "no block is open"
    return block


def insist(a: Size, b: Size, message: str, *values: Size) -> None:
    """Like `require_at_most`, outside an operator's definition."""
    require(not at_most(b + 1, a), message.format(*values))
    if not at_most(a, b):
        current_block().checks.append(placed(Check(b - a, message, values)))
