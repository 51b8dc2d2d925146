"""Reduces a large tensor to a few numbers in two steps, so that threads share it and sums round less."""

from tensmith.compiler.ops.movement import reshaped
from tensmith.compiler.ops.precision import convert, widen
from tensmith.compiler.ops.reduction import reduce
from tensmith.ir.expr.size import estimate
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node

FEW_RESULTS = 8
LARGE = 1 << 17  # elements for each result; a softmax over a vocabulary is faster in one kernel
RUN_LENGTHS = range(4096, 255, -1)


def split_reductions(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if node.op is not reduce:
            return None
        x, combiner, results = node.inputs[0], node.attributes["combiner"], estimate(node.size)
        if not 0 < results <= FEW_RESULTS or estimate(x.size) < LARGE * results:
            return None
        axes = [axis for axis in node.attributes["axes"] if x.shape[axis] != 1]
        x, extent = widen(x), x.shape[axes[0]]
        if len(axes) == 1:
            run = next((length for length in RUN_LENGTHS if extent % length == 0), None)
            if run is None:
                return None
            x = reshaped(x, (*x.shape[: axes[0]], extent // run, run, *x.shape[axes[0] + 1 :]))
            axes.append(axes[0] + 1)
        partial = reduce(x, combiner=combiner, axes=(axes[-1],))
        return convert(
            reshaped(reduce(partial, combiner=combiner, axes=tuple(axes[:-1])), node.shape), node.dtype
        )

    return rewrite(graph, rule)
