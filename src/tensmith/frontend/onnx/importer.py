"""Turns an ONNX graph into Tensmith's, a node at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence

from onnx import NodeProto, ValueInfoProto
from onnx.defs import OpSchema

from tensmith.base.errors import ModelError, TensmithError, UnsupportedError
from tensmith.compiler.ops.creation import settle
from tensmith.frontend.onnx import operators  # noqa: F401  (fills the registry)
from tensmith.frontend.onnx.call import Call
from tensmith.frontend.onnx.files import ModelFile
from tensmith.frontend.onnx.functions import inline_functions, standard_body
from tensmith.frontend.onnx.idioms import recognise_idioms
from tensmith.frontend.onnx.inputs import Pins, import_inputs
from tensmith.frontend.onnx.ordering import execution_order, node_name
from tensmith.frontend.onnx.registry import CUSTOM_OPERATORS, OPERATORS
from tensmith.frontend.onnx.schemas import check_operands, find_schemas, read_attributes
from tensmith.frontend.onnx.tensors import TensorReader, dtype_of
from tensmith.ir.expr.size import Check
from tensmith.ir.graph.control import recording
from tensmith.ir.graph.graph import Graph, trace
from tensmith.ir.graph.node import Node, constant, origin, require

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input
_MOST_ELEMENTS = 1 << 56
_MOST_AXES = 16  # folding needs up to twice as many, and NumPy broadcasts at most 32


def import_model(model: ModelFile, shapes: Pins | None = None) -> Graph:
    """The model's graph. `shapes` maps inputs to shapes, or symbolic sizes to values."""
    return import_values(model, shapes)[0]


def import_values(model: ModelFile, shapes: Pins | None = None) -> tuple[Graph, Mapping[str, Node]]:
    """The model's graph, and the node behind each of its named values, whether or not an output needs it."""
    model = recognise_idioms(inline_functions(model))
    graph = model.outline.graph
    schemas = find_schemas(model.outline)
    tensors = TensorReader(model)
    arrays, narrow = tensors.initializers(), tensors.narrow_initializers()
    order = execution_order(graph.node, {*arrays, *narrow, *(value.name for value in graph.input)})
    require(len(graph.output) > 0, "the model has no outputs")

    fixed = set(arrays)
    if model.outline.ir_version >= _FIRST_IR_WITH_DEFAULTS:  # a default gives way, unless it decides a shape
        fixed &= _needed_at_compile_time([(graph.node[position], schemas[position]) for position in order])
    declared = [value for value in graph.input if value.name not in fixed and value.name not in narrow]
    inputs = import_inputs(declared, arrays, {} if shapes is None else shapes)

    scope = _Scope(tensors)
    scope.values |= {name: constant(array) for name, array in arrays.items()} | narrow
    scope.values |= {value.name: node for value, node in zip(declared, inputs)}
    with recording() as kept:
        for position in order:
            scope.add(graph.node[position], node_name(graph.node[position], position), schemas[position])
    outputs = {value.name: scope.output(value) for value in graph.output}
    return trace(inputs, outputs, scope.checks, kept), scope.values


def _needed_at_compile_time(steps: Sequence[tuple[NodeProto, OpSchema | None]]) -> set[str]:
    """The values whose contents decide a shape, or an operator's form."""
    needed: set[str] = set()
    for node, schema in reversed(steps):
        if not needed.isdisjoint(filter(None, node.output)) and node.op_type not in ("Shape", "Size"):
            needed.update(node.input)
        elif schema is not None and (fixed := OPERATORS[schema.name].fixed):
            needed.update(name for name, formal in zip(node.input, schema.inputs) if formal.name in fixed)
    return needed


class _Scope:
    """The values of a graph that is being imported, by their ONNX names."""

    def __init__(self, tensors: TensorReader) -> None:
        self.values: dict[str, Node] = {}
        self.checks: list[Check] = []
        self._tensors = tensors

    def add(self, node: NodeProto, name: str, schema: OpSchema | None) -> None:
        place = f"node {name!r} ({node.op_type})"
        try:
            with origin([name]):
                self._convert(node, schema)
        except TensmithError as error:
            raise type(error)(f"{place}: {error}") from None
        except (OverflowError, MemoryError, RecursionError) as error:
            raise UnsupportedError(f"{place}: a size or a value is too large: {error}") from None
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # A schema cannot rule out every senseless node. The cause is kept, in case the fault is ours.
            raise ModelError(f"{place} cannot be imported: {error!r}") from error

    def output(self, declared: ValueInfoProto) -> Node:
        """Declared shapes are often stale, and are ignored. A wrong type is an error."""
        name, code = declared.name, declared.type.tensor_type.elem_type
        require(isinstance(name, str) and name in self.values, f"nothing defines the output {name!r}")
        node = self.values[name]
        try:
            dtype = dtype_of(code) if code else node.dtype
        except TensmithError as error:
            raise type(error)(f"output {name!r}: {error}") from None
        if dtype is not node.dtype:
            raise ModelError(f"output {name!r} is declared as {dtype}, but is {node.dtype}")
        return node

    def _convert(self, node: NodeProto, schema: OpSchema | None) -> None:
        operands = [self.values[name] if name else None for name in node.input]
        if schema is None:
            attributes = read_attributes(None, node, self._tensors)
            self._define(node, operands, CUSTOM_OPERATORS[node.domain, node.op_type](*operands, **attributes))
            return
        check_operands(schema, operands, len(node.output))
        call = Call(schema.since_version, read_attributes(schema, node, self._tensors), node.output)
        convert = OPERATORS[schema.name].convert
        if convert is None:
            body = standard_body(node, schema, operands)
            for inner, inner_schema in zip(body.graph.node, find_schemas(body)):
                self._convert(inner, inner_schema)
            return
        self._define(node, operands, convert(call, *operands))

    def _define(self, node: NodeProto, operands: list[Node | None], converted: Node | Sequence[Node]) -> None:
        results = [converted] if isinstance(converted, Node) else converted
        for position, name in enumerate(node.output):
            if name:
                require(position < len(results), f"it does not give the output {name!r}")
                _require_addressable(results[position])
                # Later sizes rest on these checks, even where only the result's shape is ever used.
                self.checks += _checks_between(operands, results[position])
                self.values[name] = settle(results[position])


def _require_addressable(node: Node) -> None:
    """Generated code holds sizes and strides in 64-bit integers, even those of an empty tensor."""
    if math.prod(size for size in node.shape if isinstance(size, int) and size) > _MOST_ELEMENTS:
        raise UnsupportedError(f"its result {node} is too large")
    if node.rank > _MOST_AXES:
        raise UnsupportedError(f"its result has {node.rank} axes, and the limit is {_MOST_AXES}")


def _checks_between(operands: Sequence[Node | None], result: Node) -> Iterator[Check]:
    seen, stack = set(operands), [result]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += node.inputs
            yield from node.checks
