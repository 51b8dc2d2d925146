"""Turns an ONNX graph into Tensmith's, a node at a time."""

from collections.abc import Iterator, Sequence

from onnx import NodeProto, ValueInfoProto
from onnx.defs import OpSchema

from tensmith.base.errors import ModelError, TensmithError, UnsupportedError
from tensmith.compiler.ops.creation import settle
from tensmith.frontend.onnx import operators  # noqa: F401  (fills the registry)
from tensmith.frontend.onnx.call import Call
from tensmith.frontend.onnx.files import ModelFile
from tensmith.frontend.onnx.inputs import Pins, import_inputs
from tensmith.frontend.onnx.ordering import execution_order, node_name
from tensmith.frontend.onnx.registry import OPERATORS
from tensmith.frontend.onnx.schemas import check_operands, find_schemas, read_attributes
from tensmith.frontend.onnx.tensors import TensorReader, dtype_of
from tensmith.ir.expr.size import Check
from tensmith.ir.graph.graph import Graph, trace
from tensmith.ir.graph.node import Node, constant, origin, require

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input


def import_model(model: ModelFile, shapes: Pins | None = None) -> Graph:
    """The model's graph. `shapes` maps inputs to shapes, or symbolic sizes to values."""
    graph = model.proto.graph
    schemas = find_schemas(model.proto)
    tensors = TensorReader(model)
    arrays = {tensor.name: tensors.dense(tensor) for tensor in graph.initializer}
    arrays |= {tensor.values.name: tensors.sparse(tensor) for tensor in graph.sparse_initializer}
    order = execution_order(graph.node, {*arrays, *(value.name for value in graph.input)})
    require(len(graph.output) > 0, "the model has no outputs")

    fixed = set(arrays) if model.proto.ir_version < _FIRST_IR_WITH_DEFAULTS else set()
    while True:
        declared = [value for value in graph.input if value.name not in fixed]
        inputs = import_inputs(declared, arrays, {} if shapes is None else shapes)
        scope = _Scope(tensors)
        scope.values = {name: constant(array) for name, array in arrays.items()}
        scope.values |= {value.name: node for value, node in zip(declared, inputs)}
        for position in order:
            scope.add(graph.node[position], node_name(graph.node[position], position), schemas[position])
        if not scope.assumed:
            return trace(inputs, {value.name: scope.output(value) for value in graph.output}, scope.checks)
        # A default that decided a shape cannot be overridden, so its input becomes a constant.
        fixed |= {node.name for node in scope.assumed}


class _Scope:
    """The values of a graph that is being imported, by their ONNX names."""

    def __init__(self, tensors: TensorReader) -> None:
        self.values: dict[str, Node] = {}
        self.assumed: set[Node] = set()
        self.checks: list[Check] = []
        self._tensors = tensors

    def add(self, node: NodeProto, name: str, schema: OpSchema) -> None:
        place = f"node {name!r} ({node.op_type})"
        try:
            with origin([name]):
                self._convert(node, schema)
        except TensmithError as error:
            raise type(error)(f"{place}: {error}") from None
        except (OverflowError, MemoryError) as error:
            raise UnsupportedError(f"{place}: a size or a value is too large: {error}") from None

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

    def _convert(self, node: NodeProto, schema: OpSchema) -> None:
        operands = [self.values[name] if name else None for name in node.input]
        check_operands(schema, operands, len(node.output))
        call = Call(
            schema.since_version, read_attributes(schema, node, self._tensors), node.output, self.assumed
        )
        converted = OPERATORS[node.op_type].convert(call, *operands)
        results = [converted] if isinstance(converted, Node) else converted
        for position, name in enumerate(node.output):
            if name:
                require(position < len(results), f"it does not give the output {name!r}")
                # Later sizes rest on these checks, even where only the result's shape is ever used.
                self.checks += _checks_between(operands, results[position])
                self.values[name] = settle(results[position])


def _checks_between(operands: Sequence[Node | None], result: Node) -> Iterator[Check]:
    seen, stack = set(operands), [result]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += node.inputs
            yield from node.checks
