"""Runs excerpts of a model, each optimised as the whole is, but fed the reference's tensors.

All the excerpts of one round are compiled as one graph, so that repeated layers share their kernels.
"""

import io
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensmith.base.target import Target
from tensmith.compiler.pipeline import compile_graph
from tensmith.ir.expr.formula import Formula, Tensor, compute
from tensmith.ir.expr.index import Shape, flatten
from tensmith.ir.expr.size import Symbol, symbol
from tensmith.ir.graph.graph import ancestors, trace
from tensmith.ir.graph.node import Node, op, placeholder
from tensmith.runtime.executable import Executable
from tensmith.tools.differences import Difference, Tolerance
from tensmith.tools.dissection import Array, Dissection, Step

BOUNDARY_SHARE = 1e-3  # of a quantised tensor; float32's rounding moves about one value in 100,000


@dataclass(frozen=True)
class Finding:
    step: Step
    steps: tuple[Step, ...]  # all that lie between the reference's tensors and the one that differs
    difference: Difference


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
        threads: int | None,
    ) -> None:
        self._model, self._reference, self._tolerance = model, reference, tolerance
        self._target, self._threads = target, threads
        self.varying = set(model.graph.inputs)  # the rest stay constants, to be folded and packed as usual
        for node in ancestors(model.values.values()):
            if not self.varying.isdisjoint(node.inputs):
                self.varying.add(node)
        self._names: dict[Node, list[str]] = {}
        for name in model.producers:
            self._names.setdefault(model.values[name], []).append(name)
        self._readers: dict[str, set[Step]] = {name: set() for name in model.values}
        for step in model.steps:
            for name in filter(None, step.proto.input):
                self._readers[name].add(step)

    def check(self, excerpts: Sequence[Collection[Step]]) -> list[Finding]:
        """What differs, earliest first."""
        feeds, inputs = dict(self._model.feeds), list(self._model.graph.inputs)
        outputs: dict[str, Node] = {}
        meanings: list[tuple[str, set[Step]]] = []
        for steps in map(set, excerpts):
            copies: dict[Node, Node] = {}
            for name in self._results(steps):
                needed, cuts = self._walk(name, steps)
                for node in sorted(needed - copies.keys(), key=lambda node: node.serial):
                    if node in cuts:
                        copies[node] = self._fed(node, self._reference[cuts[node]], inputs, feeds)
                    elif node in self.varying and not node.is_input:
                        copies[node] = node.with_inputs(tuple(copies.get(x, x) for x in node.inputs))
                result = self._model.values[name]
                outputs[str(len(outputs))] = copies.get(result, result)
                inside = (
                    self._names[x][0] for x in needed - cuts.keys() if x in self.varying and x in self._names
                )
                meanings.append((name, {self._model.producers[each] for each in (name, *inside)}))
        if not outputs:
            return []
        file = io.BytesIO()
        compile_graph(trace(inputs, outputs, self._model.graph.checks), self._target, file)
        with Executable(file, self._threads) as executable:
            results = executable.run(feeds)
        findings = [
            Finding(self._model.producers[name], in_order(steps), difference)
            for (name, steps), result in zip(meanings, results)
            if not (difference := self._tolerance.measure(name, result, self._reference[name])).ok
            and not _is_rounding(difference, result, steps)
        ]
        return sorted(findings, key=lambda finding: (finding.step.number, len(finding.steps)))

    def _results(self, steps: set[Step]) -> Iterator[str]:
        """The outputs of `steps` that none of them reads. Asking for more would keep them from fusing."""
        for step in in_order(steps):
            for name in step.outputs:
                if name in self._reference and self._readers[name].isdisjoint(steps):
                    yield name

    def _walk(self, result: str, steps: set[Step]) -> tuple[set[Node], dict[Node, str]]:
        """The nodes that `result` needs, and those of them for which the reference has a tensor to use."""
        pending, cuts = [self._model.values[result]], {}
        needed = set(pending)
        while pending:
            node = pending.pop()
            if (name := self._given(node, steps, self._model.producers[result])) is not None:
                cuts[node] = name
            else:
                unseen = {operand for operand in node.inputs if operand in self.varying} - needed
                needed |= unseen
                pending += unseen
        return needed, cuts

    def _given(self, node: Node, steps: set[Step], last: Step) -> str | None:
        """The reference's tensor for `node`. It has several names where an operator changes nothing."""
        for name in self._names.get(node, []) if node in self.varying and not node.is_input else []:
            step = self._model.producers[name]
            if step in steps or step.number > last.number:
                break
            if name in self._reference and self._reference[name].shape == self._model.shape_of(name):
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
