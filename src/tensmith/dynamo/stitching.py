"""Builds what PyTorch runs: a graph of calls to compiled regions, and of all that lies between them."""

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, GraphModule, Proxy, map_arg
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from tensmith.dynamo import nodes
from tensmith.dynamo.gpu import GpuRegion
from tensmith.dynamo.layouts import dense_order, fills_storage, from_parts, is_row_major, parts_of, restrided
from tensmith.dynamo.nodes import value_of
from tensmith.dynamo.partition import Partition
from tensmith.dynamo.randomness import blank
from tensmith.dynamo.region import Region
from tensmith.dynamo.subgraphs import Subgraph, extract
from tensmith.frontend.aten.sizes import SYMBOLIC

CompileRegion: TypeAlias = Callable[[Subgraph], Region | GpuRegion]


def stitched(module: Any, partition: Partition, compile_region: CompileRegion) -> Callable[..., Any]:
    """A function with the arguments and results of `module`."""
    stages = defaultdict(list)
    for node, stage in partition.stages.items():
        stages[stage].append(node)
    output, writer = module.graph.output_node(), _Writer(partition)
    for stage, members in sorted(stages.items()):
        if stage % 2 == 0:
            for node in members:
                writer.value(node)
        else:
            readers = [output, *(node for node, other in partition.stages.items() if other > stage)]
            writer.call_region(extract(module, partition, members, readers), compile_region)
    writer.graph.output(map_arg(output.args[0], writer.value))
    forward: Callable[..., Any] = GraphModule(module, writer.graph).forward
    return forward


class _Writer:
    def __init__(self, partition: Partition) -> None:
        self.graph, self._partition = Graph(), partition
        self._tracer = torch.fx.proxy.GraphAppendingTracer(self.graph)
        self._values: dict[Any, Any] = {}  # by the original node
        self._numbers: dict[Any, Any] = {}  # by expression

    def value(self, node: Any) -> Any:
        """What floats is made on first use."""
        if node not in self._values:
            example = value_of(node)
            if node.target is blank:
                made = self._blank(example)
            elif nodes.is_layout_query(node) and self._partition.floats(node):
                made = self.number(example)
            else:
                made = self.graph.node_copy(node, self.value)
                made.meta, made.type = {}, None
            self._values[node] = made
        return self._values[node]

    def number(self, example: Any) -> Any:
        if not isinstance(example, SYMBOLIC):
            return example
        if (expression := example.node.expr) not in self._numbers:
            symbols = {each: Proxy(self._symbol(each), self._tracer) for each in expression.free_symbols}
            result = sympy_interp(PythonReferenceAnalysis, symbols, expression)
            self._numbers[expression] = result.node if isinstance(result, Proxy) else result
        return self._numbers[expression]

    def call_region(self, subgraph: Subgraph, compile_region: CompileRegion) -> None:
        region = compile_region(subgraph)
        operands = tuple(self._operand(subgraph, name) for name in region.inputs)
        call = self.graph.call_function(region.run, operands)
        results = [
            self.graph.call_function(operator.getitem, (call, n)) for n in range(len(subgraph.results))
        ]
        for node, result in zip(subgraph.results, results):
            if value_of(node).is_complex():
                result = self.graph.call_function(from_parts, (result,))
            self._values[node] = result
            self._lay_out(node, result)
        self._values |= {node: None for node in subgraph.members if value_of(node) is None}

    def _operand(self, subgraph: Subgraph, name: str) -> Any:
        if name in subgraph.symbols:
            return self._symbol(subgraph.symbols[name])
        node, order = subgraph.operands[name], subgraph.traced.orders.get(name)
        value = self.value(node)
        if torch.is_tensor(example := value_of(node)) and example.is_complex():
            value = self.graph.call_function(parts_of, (value,))
        return value if order is None else self.graph.call_method("permute", (value, order))

    def _lay_out(self, node: Any, dense: Any) -> None:
        """Give a region's result the strides that PyTorch would have. It stays a tensor that is no view."""
        if is_row_major(example := value_of(node)):
            return
        graph, order = self.graph, dense_order(example) or range(example.ndim)
        places = [*map(order.index, range(example.ndim))]
        if not nodes.symbols_in(example) <= self._known(node):  # its sizes depend on data
            self._values[node] = graph.call_method("permute", (dense, places))
            return
        shape, strides = ([*map(self.number, part)] for part in (example.shape, example.stride()))
        if fills_storage(example):
            self._values[node] = graph.call_method("as_strided_", (dense, shape, strides))
        else:
            plain, offset = (
                graph.call_method("permute", (dense, places)),
                self.number(example.storage_offset()),
            )
            self._values[node] = graph.call_function(restrided, (plain, strides, offset))

    def _known(self, excluded: Any) -> set[Any]:
        definers = self._partition.definers.items()
        return {symbol for symbol, node in definers if node in self._values and node is not excluded}

    def _blank(self, example: Any) -> Any:
        layout = tuple([*map(self.number, part)] for part in (example.shape, example.stride()))
        kind = {"dtype": example.dtype, "device": example.device}
        return self.graph.call_function(torch.empty_strided, layout, kind)

    def _symbol(self, symbol: Any) -> Any:
        node = self._partition.definers[symbol]
        value, example = self.value(node), value_of(node)
        if not torch.is_tensor(example):
            return value
        for method, parts in (("size", example.shape), ("stride", example.stride())):
            for axis, part in enumerate(parts):
                if nodes.is_symbol(part, symbol):
                    return self.graph.call_method(method, (value, axis))
        return self.graph.call_method("storage_offset", (value,))
