"""Softmax, normalisations, and any other chain of last-axis reductions: passes over one cached row."""

from collections.abc import Callable, Mapping
from functools import partial

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.ir.expr.formula import identity
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import Expr, cast
from tensmith.ir.expr.size import Size, ceil_div, product, round_up, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import SCALAR, Lanes, vector_loop
from tensmith.ir.schedule.lowering import reduce_lanes
from tensmith.ops.reduction import reduce


def row_reduction_kernel(kernel: CpuBuilder) -> None:
    passes = RowPasses(kernel)
    leading = kernel.group.root.shape[:-1]
    with kernel.task_loop(product(leading)) as task:
        row = unflatten(task, leading)
        passes.emit(row, {}, lambda column, value, lanes: kernel.write((*row, column), value, lanes))


class RowPasses:
    """One pass for each reduction in `group.row_reduction`, and one for the result.

    A value that a later pass needs waits in scratch, so nothing is computed twice.
    """

    def __init__(self, kernel: CpuBuilder) -> None:
        self._kernel, self._nodes = kernel, kernel.group.row_reduction
        self._shape = self._nodes[-1].shape
        self._width = 2 * kernel.isa.lanes(self._nodes[-1].dtype)
        self._column = variable("column", self._shape[-1])
        ends = [*(node for node in self._nodes if node.op is reduce), self._nodes[-1]]
        self._computed: dict[Node, list[Node]] = {}  # by each pass, in order
        self._loaded: dict[Node, list[Node]] = {}
        done: set[Node] = set()
        for end in ends:
            needed = self._needed(end.inputs[0] if end.op is reduce else end, done)
            self._computed[end] = [node for node in needed if node not in done]
            self._loaded[end] = [node for node in needed if node in done]
            done.update(needed)
        kept = (node for nodes in self._loaded.values() for node in nodes if node is not kernel.group.scores)
        length = round_up(self._shape[-1], self._width)
        self._kept = {node: kernel.scratch(node.dtype, length) for node in dict.fromkeys(kept)}

    def _needed(self, target: Node, done: set[Node]) -> list[Node]:
        """The full-row members that a pass touches on its way to `target`."""
        found, stack = set(), [target]
        while stack:
            node = stack.pop()
            if node not in found and node.shape == self._shape and node in self._kernel.group.members:
                found.add(node)
                if node in self._nodes and node not in done:
                    stack += node.inputs
        return sorted(found, key=lambda node: node.serial)

    def emit(
        self, row: Index, ready: Mapping[Node, Array], sink: Callable[[Size, Expr, Lanes], None]
    ) -> None:
        """Compute one row, and pass it to `sink`. `ready` holds rows that are already in padded scratch."""
        kernel, last = self._kernel, self._nodes[-1]
        with kernel.given({}) as values:
            for node in self._nodes:
                if node.op is reduce:
                    combiner = node.attributes["combiner"]
                    start = identity(combiner, node.dtype.arithmetic)
                    loop = partial(self._pass, node, row, ready)
                    terms = ceil_div(self._shape[-1], self._width)
                    total = reduce_lanes(kernel.b, combiner, start, self._width, loop, terms)
                    values[node] = cast(total, node.dtype)
                elif node.shape != self._shape:
                    values[node] = kernel.read(node, (*row, 0), SCALAR)
            self._pass(
                last, row, ready, lambda value, lanes: sink(self._column, cast(value, last.dtype), lanes)
            )

    def _pass(
        self, end: Node, row: Index, ready: Mapping[Node, Array], sink: Callable[[Expr, Lanes], None]
    ) -> None:
        kernel, index = self._kernel, (*row, self._column)
        arrays = {**self._kept, **ready}

        def step(lanes: Lanes) -> None:
            with kernel.given({}) as values:
                for node in (*self._loaded[end], *self._computed[end]):
                    # Scratch is padded to whole vectors, so it needs no mask.
                    if node in self._loaded[end] or node in ready:
                        value = arrays[node].load(lanes.start, lanes.width)
                    else:
                        value = kernel.read(node, index, lanes)
                        if node in self._kept:
                            lanes.unmasked().store(arrays[node], self._column, value)
                    if node in kernel.group.stages:
                        values[node] = value
                    else:  # a view may also be read at another index
                        kernel.remember(node, index, lanes, value)
                target = end.inputs[0] if end.op is reduce else end
                sink(cast(kernel.read(target, index, lanes), target.dtype.arithmetic), lanes)

        vector_loop(kernel.b, self._column, self._shape[-1], self._width, step)
