"""Decides which nodes are compiled together, and which PyTorch runs between those regions.

    a = x * 2                  stage 0, PyTorch:   r = rand(...)
    r = rand(...)              stage 1, compiled:  a = x * 2
    b = linalg_inv(a.t())  ->  stage 2, PyTorch:   b = linalg_inv(a.t())
    y = (b + r)[0]             stage 3, compiled:  s = b + r
                               at the end:         y = s[0]

Views and arithmetic on sizes have no stage: they *float*, and are repeated wherever they are used. So only
tensors that own their memory leave a region, and PyTorch itself makes each view that the program can see.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensmith.dynamo import nodes
from tensmith.dynamo.layouts import fills_storage
from tensmith.dynamo.nodes import aten, is_item, is_view, value_of
from tensmith.dynamo.randomness import is_draw
from tensmith.frontend.aten.support import refusal

# Reading a number, or raising PyTorch's error for one.
_READS = (aten._local_scalar_dense.default, aten._assert_async.default, aten._assert_async.msg)
# What tracing has settled, or what an `_assert_scalar` repeats.
_SETTLED = (
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


class Partition:
    """PyTorch runs the even stages, and each odd one is a region."""

    def __init__(self, graph: Any, refused: Mapping[Any, str]) -> None:
        """`refused` has the reasons for nodes that seemed fit to compile, and were not."""
        self.stages: dict[Any, int] = {}
        self.fallbacks: dict[Any, str] = {}  # the work that PyTorch has to do, and why
        self.definers: dict[Any, Any] = {}  # the first node whose result shows each symbol
        self._refused = refused
        self._needs: dict[Any, set[Any]] = {}  # the staged nodes that must come first
        self._last_draw: set[Any] = set()
        self._barrier: set[Any] = set()
        self._since_barrier: set[Any] = set()
        for node in graph.nodes:
            if node.op != "output" and node.target not in _SETTLED:
                self._place(node)
        self._delay_compiled()

    def floats(self, node: Any) -> bool:
        return node not in self.stages

    def sources(self, node: Any) -> Iterator[Any]:
        """The staged nodes whose results `node` reads, through any views."""
        for operand in node.all_input_nodes:
            if not self.floats(operand):
                yield operand
            elif not nodes.is_arithmetic(operand):
                yield from self.sources(operand)

    def reads(self, node: Any) -> set[Any]:
        """Its sources, and the staged nodes that give the sizes which it or its views use."""
        found = set(self.sources(node))
        for each in (node, *node.all_input_nodes):
            found |= self._needs.get(each, set()).intersection(self.definers.values())
        return found

    def _place(self, node: Any) -> None:
        """Give it the earliest stage that it can have."""
        symbols = nodes.symbols_in(value_of(node))
        needs = {self.definers[symbol] for symbol in symbols if symbol in self.definers}
        if not (is_known := nodes.is_arithmetic(node) and symbols <= self.definers.keys()):
            for operand in node.all_input_nodes:
                needs |= self._needs[operand] if self.floats(operand) else {operand}
        self._needs[node] = needs
        if is_known or node.op == "get_attr" or self._is_floating_view(node):
            return
        compiled = self._is_compiled(node)
        needs |= self._barrier
        if is_draw(node) or (node in self.fallbacks and getattr(node.target, "namespace", "") != "aten"):
            needs |= self._last_draw  # others' operators may draw too, and not say so
            self._last_draw = {node}
        if nodes.is_mutation(node):
            needs |= self._since_barrier
            self._barrier, self._since_barrier = {node}, set()
        self._since_barrier.add(node)
        stage = max((self.stages[each] for each in needs), default=0)
        self.stages[node] = stage + (stage % 2 != compiled)
        if not isinstance(value := value_of(node), list | tuple):
            for number in nodes.numbers_in(value):
                for symbol in (number.node._expr, number.node.expr):
                    if symbol.is_Symbol:
                        self.definers.setdefault(symbol, node)

    def _is_floating_view(self, node: Any) -> bool:
        if not is_view(node):
            return False
        if is_item(node):
            return self.floats(node.args[0])
        if node.target is aten.as_strided.default and not self._owns_storage(node.args[0]):
            return False
        return self._refusal(node) is None

    def _owns_storage(self, node: Any) -> bool:
        """Whether its elements are all that `as_strided` can reach. An input may be a view of anything."""
        return node.op != "placeholder" and not is_view(node) and fills_storage(value_of(node))

    def _is_compiled(self, node: Any) -> bool:
        if is_item(node):
            return self.stages[node.args[0]] % 2 == 1
        if node.target is aten._assert_scalar.default and node not in self._refused:
            return any(self.stages[each] % 2 for each in self._needs[node])
        if node.op == "placeholder" or node.target in _READS or nodes.is_arithmetic(node):
            return False
        if is_view(node) or is_draw(node) or nodes.is_mutation(node) or _copies_storage(node):
            return False
        if reason := self._refusal(node):
            self.fallbacks[node] = reason
        return not reason

    def _refusal(self, node: Any) -> str | None:
        return self._refused.get(node) or refusal(node)

    def _delay_compiled(self) -> None:
        """Compute each value in the last region that can, beside its users. Checks stay ahead of them."""
        latest: dict[Any, int] = {}
        last = max((stage for stage in self.stages.values() if stage % 2), default=0)
        for node, stage in reversed(self.stages.items()):
            if stage % 2 and node.users:
                self.stages[node] = stage = latest.get(node, last)
            for each in self._needs[node]:
                latest[each] = min(latest.get(each, last), stage - (stage % 2 == 0))
        for node in self.stages:
            if is_item(node):
                self.stages[node] = self.stages[node.args[0]]


def _copies_storage(node: Any) -> bool:
    """Whether its result keeps memory that lies between its elements, and that `as_strided` may read."""
    value = value_of(node)
    if not torch.is_tensor(value) or not _reaches_storage(node):
        return False
    return not fills_storage(value)


def _reaches_storage(node: Any) -> bool:
    strided = (aten.as_strided.default, aten.as_strided_scatter.default)
    return any(
        user.args[0] is node and (user.target in strided or (is_view(user) and _reaches_storage(user)))
        for user in node.users
        if user.args
    )
