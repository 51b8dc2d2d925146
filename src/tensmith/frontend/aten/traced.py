"""A graph that PyTorch has traced, with its weights and its interface: what both routes compile."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensmith.base.dtypes import boolean, float64, int64, uint8
from tensmith.frontend.aten.call import tensor
from tensmith.frontend.aten.guards import guard_expression
from tensmith.frontend.aten.importer import Importer, require_supported
from tensmith.frontend.aten.sizes import SYMBOLIC, may_be_negative, size_of_data
from tensmith.frontend.aten.tensors import array_of, dtype_of
from tensmith.frontend.pins import Declared, Pins, pinned_sizes
from tensmith.ir.expr.size import Size, symbol
from tensmith.ir.graph.control import recording
from tensmith.ir.graph.graph import Graph, trace
from tensmith.ir.graph.node import Node, constant, escape, placeholder
from tensmith.ops.movement import inverse, same_shape, transpose


@dataclass(frozen=True)
class Traced:
    module: Any  # an FX module
    weights: Mapping[str, Any]  # the placeholders whose tensors are compiled in
    outputs: Sequence[str | None]  # a name for each result that is wanted
    orders: Mapping[str, tuple[int, ...]] = field(
        default_factory=dict
    )  # inputs and outputs that are transposed
    size_names: Mapping[str, str] = field(default_factory=dict)  # the user's names for PyTorch's symbols
    ranges: Mapping[Any, Any] = field(default_factory=dict)
    guards: Sequence[str] = ()
    # An input that is a size then comes as an empty array of shape `(size, 0)`, so that no size is data.
    passes_extents: bool = False

    @property
    def examples(self) -> dict[str, Any]:
        return {node.name: node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")}

    def contents(self) -> Iterator[Any]:
        """Texts and arrays that together decide what the graph computes."""
        yield repr((torch.__version__, self.outputs, self.orders, self.size_names, self.ranges, self.guards))
        yield repr(self.passes_extents)
        held = dict(self.weights)
        for path, part in self.module.named_modules():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
                types = [(x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x for x in values]
                yield repr((path, node.name, node.op, str(node.target), node.args, node.kwargs, types))
                if node.op == "get_attr":
                    held[f"{path}.{node.target}"] = torch.fx.graph_module._get_attr(part, node.target)
        for name, value in held.items():
            if torch.is_tensor(value):
                yield repr((name, value.dtype, value.shape))
                yield array_of(value)


def import_traced(traced: Traced, pins: Pins) -> Graph:
    require_supported(traced.module)
    importer, examples = Importer(), traced.examples
    sizes, inputs = importer.sizes, _tensor_inputs(traced, pins)
    tensors = {
        name: transpose(node, order=inverse(traced.orders[name])) if name in traced.orders else node
        for name, node in inputs.items()
    }
    dimensions = [pair for name, x in tensors.items() for pair in zip(examples[name].shape, x.shape)]
    for number, size in dimensions:
        sizes.bind(number, size)
    _solve_derived(importer, dimensions)
    values: dict[str, Any] = {name: constant(array_of(weight)) for name, weight in traced.weights.items()}
    with recording() as kept:
        for name, number in examples.items():
            if isinstance(number, SYMBOLIC) and not sizes.can_tell(number):
                inputs[name], values[name] = _number_input(name, number, traced.passes_extents)
                sizes.bind(number, values[name])
        for name, node in tensors.items():
            values[name] = same_shape(node, tuple(map(sizes.value, examples[name].shape)))
        _require_assumptions(importer, traced)
        arguments = [values[name] if name in values else sizes.value(x) for name, x in examples.items()]
        results = importer.run(traced.module, arguments)
    outputs = {name: _as_tensor(result) for name, result in zip(traced.outputs, results) if name}
    outputs |= {
        name: transpose(x, order=traced.orders[name]) for name, x in outputs.items() if name in traced.orders
    }
    return trace([inputs[name] for name in examples if name in inputs], outputs, importer.checks, kept)


def _number_input(name: str, number: Any, as_extent: bool) -> tuple[Node, Size | Node]:
    """The input, and the number that it gives."""
    if isinstance(number, torch.SymFloat):
        node = placeholder(name, float64, ())
        return node, node
    if as_extent and isinstance(number, torch.SymInt) and not may_be_negative(number):
        node = placeholder(name, uint8, (symbol(name), 0))
        return node, node.shape[0]
    node = placeholder(name, int64, ())
    return node, size_of_data(node, may_be_negative(number))


def _as_tensor(result: Any) -> Node:
    if isinstance(result, Node):
        return result
    return tensor(result, {bool: boolean, float: float64}.get(type(result), int64))


def _tensor_inputs(traced: Traced, pins: Pins) -> dict[str, Node]:
    def declared(number: Any) -> int | str:
        text = str(number)
        named = re.sub(r"\w+", lambda word: traced.size_names.get(word[0], word[0]), text)
        return int(text) if text.isdecimal() else named

    examples = {name: x for name, x in traced.examples.items() if torch.is_tensor(x)}
    shapes: dict[str, Declared] = {
        name: tuple(declared(x.shape[axis]) for axis in traced.orders.get(name, range(x.ndim)))
        for name, x in examples.items()
        if name not in traced.weights
    }
    pinned = pinned_sizes(shapes, pins)
    return {
        name: placeholder(
            name,
            dtype_of(examples[name].dtype),
            tuple(size if isinstance(size, int) else pinned.get(size, symbol(size)) for size in shape),
        )
        for name, shape in shapes.items()
    }


def _solve_derived(importer: Importer, dimensions: Sequence[tuple[Any, Size]]) -> None:
    """Find `n` where the inputs have only sizes such as `2*n + 1`."""
    for number, size in dimensions:
        if not importer.sizes.can_tell(number) and len(unknown := number.node.expr.free_symbols) == 1:
            offset, term = number.node.expr.as_coeff_Add()
            factor, rest = term.as_coeff_Mul()
            if rest in unknown:
                importer.sizes.known[rest] = (size - int(offset)) // int(factor)


def _require_assumptions(importer: Importer, traced: Traced) -> None:
    """The graph is right only for the sizes that it was traced for. Like PyTorch, allow 0 and 1 for 2."""
    for name, bounds in traced.ranges.items():
        if name in importer.sizes.known and name.is_integer:
            size, label = importer.sizes.known[name], escape(traced.size_names.get(str(name), str(name)))
            start = f"{label} is {{}}, but the program was exported for"
            if bounds.lower.is_Integer and bounds.lower > 2:
                importer.require(size - int(bounds.lower), f"{start} at least {bounds.lower}", size)
            if bounds.upper.is_Integer:
                importer.require(int(bounds.upper) - size, f"{start} at most {bounds.upper}", size)
    inputs = {name: x for name, x in traced.examples.items() if name not in traced.weights}
    for guard in traced.guards:
        if (condition := guard_expression(guard, inputs)) is not None:
            holds = importer.sizes.integer(condition)
            importer.require(holds - 1, escape(f"the program was exported for inputs with {guard}"))
