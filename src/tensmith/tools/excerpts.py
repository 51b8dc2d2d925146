"""Runs excerpts of a model, each optimised as the whole is, but fed the reference's tensors.

All the excerpts of one round are compiled as one graph, so that repeated layers share their kernels. Only one
that finds a size from data has a graph to itself, since the others are given the reference's sizes.
"""

import io
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensmith.api.targets import Opener
from tensmith.backends import backend_for
from tensmith.base.dtypes import boolean
from tensmith.base.target import Target
from tensmith.compiler.interpreter.sizes import value_of
from tensmith.compiler.pipeline import compile_graph
from tensmith.ir.expr.formula import Formula, Tensor, compute
from tensmith.ir.expr.index import Shape, flatten
from tensmith.ir.expr.size import Symbol, leaves, lift, symbol
from tensmith.ir.graph.control import outer_symbols
from tensmith.ir.graph.graph import Graph, trace
from tensmith.ir.graph.node import Node, op, placeholder
from tensmith.ir.graph.types import lone_symbol, symbols_of
from tensmith.tools.differences import Difference, Tolerance
from tensmith.tools.dissection import Array, Dissection, Step

BOUNDARY_SHARE = 1e-3  # of a quantised tensor; float32's rounding moves about one value in 100,000


@dataclass(frozen=True)
class Finding:
    step: Step
    steps: tuple[Step, ...]  # all that lie between the reference's tensors and the one that differs
    difference: Difference


@dataclass(frozen=True)
class _Route:
    """How an excerpt reaches one of its results."""

    result: str
    computed: set[Node]  # apart from constants
    cuts: dict[Node, str]  # where the reference's tensor of this name is fed instead


@op
def shaped(flat: Tensor, *, shape: Shape) -> Formula:
    """An input's sizes must be lone symbols, so one with others is fed flat. Its size is already checked."""
    return compute(flat.dtype, shape, lambda *i: flat[flatten(i, shape)])


class Excerpts:
    def __init__(
        self,
        model: Dissection,
        reference: Mapping[str, Array],
        tolerance: Tolerance,
        target: Target,
        opener: Opener,
    ) -> None:
        self._model, self._reference, self._tolerance = model, reference, tolerance
        self._target, self._open = target, opener
        nodes = model.graph_of(model.values).nodes
        self._binders = {atom: node for node in nodes for atom in node.binds}
        self._sizes = dict(model.sizes)  # and those that depend on data, as the reference found them
        for name, node in model.values.items():
            for size, found in zip(node.shape, reference[name].shape if name in reference else ()):
                if (atom := lone_symbol(size)) is not None:
                    self._sizes.setdefault(atom, found)
        self.varying = set(model.graph.inputs)  # the rest stay constants, to be folded and packed as usual
        for node in nodes:
            if node.is_control or not self.varying.isdisjoint(node.inputs) or self._found_sizes(node):
                self.varying.add(node)
        self._names: dict[Node, list[str]] = {}
        for name in model.computed:
            self._names.setdefault(model.values[name], []).append(name)
        self._readers: dict[str, set[Step]] = defaultdict(set)
        for step in model.steps:
            for name in step.inputs:
                self._readers[name].add(step)

    def check(self, excerpts: Sequence[Collection[Step]]) -> list[Finding]:
        """What differs, earliest first."""
        shared: list[list[_Route]] = []
        findings: list[Finding] = []
        for steps in map(set, excerpts):
            routes = [self._walk(name, steps) for name in self._results(steps)]
            bound = {atom for route in routes for node in route.computed for atom in node.binds}
            if not bound:
                shared.append(routes)
            # It cannot both find a size and be fed a tensor that has the reference's.
            elif all(bound.isdisjoint(symbols_of(node.type)) for route in routes for node in route.cuts):
                findings += self._run([routes], bound)
        findings += self._run(shared, set())
        return sorted(findings, key=lambda finding: (finding.step.number, len(finding.steps)))

    def _run(self, excerpts: Sequence[Sequence[_Route]], bound: Collection[Symbol]) -> list[Finding]:
        """Compile these as one graph, whose own nodes find the sizes in `bound`."""
        routes = [route for excerpt in excerpts for route in excerpt]
        if not routes:
            return []
        feeds, inputs = dict(self._model.feeds), list(self._model.graph.inputs)
        for atom in sorted(self._sizes.keys() - self._model.sizes.keys() - {*bound}):
            inputs.append(placeholder(f"\0{len(inputs)}", boolean, (0, lift(atom))))  # only gives the size
            feeds[str(inputs[-1].name)] = np.empty((0, self._sizes[atom]), bool)
        outputs: dict[str, Node] = {}
        kept: list[Node] = []
        for excerpt in excerpts:
            copies: dict[Node, Node] = {}
            cuts = {node: name for route in excerpt for node, name in route.cuts.items()}
            computed = {node for route in excerpt for node in route.computed}
            for node in sorted(computed | cuts.keys(), key=lambda node: node.serial):
                if node not in computed:
                    copies[node] = self._fed(node, self._reference[cuts[node]], inputs, feeds)
                else:
                    copies[node] = node.with_inputs(tuple(copies.get(x, x) for x in node.inputs))
            kept += [copies[node] for node in computed if node.binds]
            for route in excerpt:
                result = self._model.values[route.result]
                outputs[str(len(outputs))] = copies.get(result, result)
        known = {*self._sizes, *bound}
        checks = [
            check
            for check in self._model.graph.checks
            if all(leaves(size) <= known for size in (check.margin, *check.values))
        ]
        file = io.BytesIO()
        compile_graph(trace(inputs, outputs, checks, kept), backend_for(self._target), file)
        with self._open(file) as executable:
            results = executable.run(feeds)
        return [finding for pair in zip(routes, results) if (finding := self._finding(*pair))]

    def _finding(self, route: _Route, result: Array) -> Finding | None:
        names = (route.result, *(self._names[node][0] for node in route.computed if node in self._names))
        steps = in_order({self._model.producers[name] for name in names})
        difference = self._tolerance.measure(route.result, result, self._reference[route.result])
        if difference.ok or _is_rounding(difference, result, steps):
            return None
        return Finding(self._model.producers[route.result], steps, difference)

    def _results(self, steps: set[Step]) -> Iterator[str]:
        """The outputs of `steps` that none of them reads. Asking for more would keep them from fusing."""
        for step in in_order(steps):
            for name in step.outputs:
                if name in self._reference and self._readers[name].isdisjoint(steps):
                    yield name

    def _walk(self, result: str, steps: set[Step]) -> _Route:
        route, pending = _Route(result, set(), {}), [self._model.values[result]]
        while pending:
            node = pending.pop()
            if node not in self.varying or node.is_input or node in route.computed or node in route.cuts:
                continue
            if (name := self._given(node, steps, self._model.producers[result])) is not None:
                route.cuts[node] = name
                continue
            route.computed.add(node)
            pending += node.inputs
            # An operator's kernels trust the size that it found itself, and would overrun any other.
            pending += (
                self._binders[atom]
                for atom in self._found_sizes(node)
                if atom not in self._sizes or self._binders[atom].sources == node.sources
            )
        return route

    def _found_sizes(self, node: Node) -> set[Symbol]:
        """Those that `node` uses of the sizes that depend on data."""
        return outer_symbols(Graph((), (node,), {}, ())) & self._binders.keys() if self._binders else set()

    def _fits(self, name: str) -> bool:
        """Whether the reference has this tensor, in the shape that its sizes should give."""
        shape = self._model.values[name].shape
        known = name in self._reference and all(leaves(size) <= self._sizes.keys() for size in shape)
        return known and self._reference[name].shape == tuple(value_of(size, self._sizes) for size in shape)

    def _given(self, node: Node, steps: set[Step], last: Step) -> str | None:
        """The reference's tensor for `node`. It has several names where an operator changes nothing."""
        for name in self._names.get(node, []):
            step = self._model.producers[name]
            if step in steps or step.number > last.number:
                break
            if self._fits(name):
                return name
        return None

    def _fed(self, node: Node, array: Array, inputs: list[Node], feeds: dict[str, Array]) -> Node:
        name = f"\0{len(inputs)}"  # unlike any name in a model
        plain = all(isinstance(size, int) or isinstance(size.atom, Symbol) for size in node.shape)
        inputs.append(placeholder(name, node.dtype, node.shape if plain else (symbol(name),)))
        feeds[name] = array if plain else array.ravel()
        return inputs[-1] if plain else shaped(inputs[-1], shape=node.shape)


def _is_rounding(difference: Difference, result: Array, steps: Collection[Step]) -> bool:
    """Whether only the few values differ that a quantiser finds on a boundary, and may round either way."""
    types = [step.proto.op_type for step in steps]
    if not any(name.endswith("QuantizeLinear") or name.startswith("QLinear") for name in types):
        return False
    most_error = 1 if result.dtype.kind in "iu" else sys.float_info.max
    return difference.wrong <= result.size * BOUNDARY_SHARE and difference.max_error <= most_error


def in_order(steps: Collection[Step]) -> tuple[Step, ...]:
    return tuple(sorted(steps, key=lambda step: step.number))
