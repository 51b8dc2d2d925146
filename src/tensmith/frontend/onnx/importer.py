"""Turns an ONNX graph into Tensmith's, a node at a time."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tensmith.base.errors import ModelError, TensmithError
from tensmith.frontend.onnx import operators  # noqa: F401  (fills the registry)
from tensmith.frontend.onnx.encoded import Named, from_bytes, to_bytes, widened
from tensmith.frontend.onnx.files import ModelFile
from tensmith.frontend.onnx.functions import inline_functions
from tensmith.frontend.onnx.idioms import recognise_idioms
from tensmith.frontend.onnx.inputs import as_donated, import_inputs
from tensmith.frontend.onnx.open_ranks import ranked
from tensmith.frontend.onnx.ordering import execution_order, node_name
from tensmith.frontend.onnx.protos import NodeProto, OpSchema, ValueInfoProto
from tensmith.frontend.onnx.rank_choice import Imported, import_with_ranks
from tensmith.frontend.onnx.registry import OPERATORS, operator_name
from tensmith.frontend.onnx.schemas import find_schemas, warn_of_newer_opset
from tensmith.frontend.onnx.scope import Budget, Scope
from tensmith.frontend.onnx.string_types import describe_text, marked_inputs, output_value, without_maps
from tensmith.frontend.onnx.strings import Marked, Strings
from tensmith.frontend.onnx.subgraphs import count_nodes, own_names
from tensmith.frontend.onnx.tensors import BYTE_TYPES, Encoded, TensorReader, dtype_of
from tensmith.frontend.onnx.values import from_interface, to_interface
from tensmith.frontend.pins import Pins
from tensmith.ir.graph.graph import Graph, trace
from tensmith.ir.graph.node import Node, require
from tensmith.ops.blocks import Block

FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed as an input
_REIMPORTS = 32  # how often the average node in a loop may be imported


def import_model(
    model: ModelFile,
    shapes: Pins | None = None,
    donated: Collection[str] = (),
    answers: Mapping[str, bool] | None = None,
) -> Graph:
    """The model's graph. `shapes` maps inputs to shapes, or symbolic sizes to values.

    With `answers`, even empty, ranks that the model leaves open are guessed: see `rank_guards`.
    """
    return import_values(model, shapes, donated, answers)[0]


def import_values(
    model: ModelFile,
    shapes: Pins | None = None,
    donated: Collection[str] = (),
    answers: Mapping[str, bool] | None = None,
) -> Imported:
    """The model's graph, and the node behind each of its named tensors, whether or not an output needs it."""
    count_nodes(model.outline)
    warn_of_newer_opset(model.outline)
    model = recognise_idioms(inline_functions(model))
    graph, size = model.outline.graph, count_nodes(model.outline)
    schemas = find_schemas(model.outline, graph)
    tensors = TensorReader(model)
    arrays, encoded = tensors.initializers(), tensors.encoded_initializers()
    order = execution_order(graph.node, {*arrays, *encoded, *(value.name for value in graph.input)})
    require(len(graph.output) > 0, "the model has no outputs")

    fixed = set(arrays)
    if model.outline.ir_version >= FIRST_IR_WITH_DEFAULTS:  # a default gives way, unless it decides a shape
        fixed &= _needed_at_compile_time([(graph.node[position], schemas[position]) for position in order])
    declared = [value for value in graph.input if value.name not in fixed and value.name not in encoded]
    flat = without_maps(declared)
    defaults = {x.name: tensors.strings.encoded(arrays[x.name]) for x in flat if x.name in arrays}
    inputs = import_inputs(flat, defaults, {} if shapes is None else shapes)
    inputs = [as_donated(node) if node.name in donated else node for node in inputs]

    def attempt() -> Imported:
        values: dict[str, Named] = {name: tensors.strings.constant(array) for name, array in arrays.items()}
        values |= encoded
        scope = Scope(model.outline, tensors, Budget(_REIMPORTS * (size + 10)), ChainMap(values))
        with Block().open() as block:
            values |= {value.name: _input(value, node) for value, node in zip(flat, inputs)}
            values |= (marked := marked_inputs(declared, values))
            for position in order:
                scope.add(graph.node[position], node_name(graph.node[position], position), schemas[position])
            results = {value.name: _output(value, values) for value in graph.output}
            outputs = {name: to_bytes(x) if isinstance(x, Encoded) else x for name, x in results.items()}
        named = {name: x for name, value in values.items() if isinstance(x := widened(value), Node)}
        ports = {**{value.name: values[value.name] for value in declared}, **results}
        byte_types = {name: x.dtype for name, x in ports.items() if isinstance(x, Encoded)}
        traced = trace(inputs, outputs, block.checks, block.kept)
        text = describe_text(traced, marked, values, tensors.strings)
        return replace(traced, byte_types=byte_types, text=text), named

    return import_with_ranks(attempt, graph, answers)


def folded_defaults(model: ModelFile) -> set[str]:
    """The initializers that are listed as inputs, but that decide a shape, and so are constants."""
    outline = inline_functions(model).outline
    graph, schemas = outline.graph, find_schemas(outline, outline.graph)
    order = execution_order(graph.node, own_names(graph))
    needed = _needed_at_compile_time([(graph.node[position], schemas[position]) for position in order])
    return needed.intersection(value.name for value in graph.input)


def _input(declared: ValueInfoProto, node: Node) -> Named:
    form = BYTE_TYPES.get(declared.type.tensor_type.elem_type)
    return from_bytes(node, form) if form else from_interface(node)


def _needed_at_compile_time(steps: Sequence[tuple[NodeProto, OpSchema | None]]) -> set[str]:
    """The values whose contents decide a shape, or an operator's form."""
    needed: set[str] = set()
    for node, schema in reversed(steps):
        if not needed.isdisjoint(filter(None, node.output)) and node.op_type not in ("Shape", "Size"):
            needed.update(node.input)
        elif schema is not None and (fixed := OPERATORS[operator_name(node)].fixed):
            needed.update(name for name, formal in zip(node.input, schema.inputs) if formal.name in fixed)
    return needed


def _output(declared: ValueInfoProto, values: Mapping[str, Named]) -> Node | Encoded:
    """Declared shapes are often stale, and are ignored. A wrong type is an error."""
    name, code = declared.name, declared.type.tensor_type.elem_type
    require(isinstance(name, str) and name in values, f"nothing defines the output {name!r}")
    found: Marked | Encoded = ranked(values[name])
    given = found if code in BYTE_TYPES else widened(found)
    value = given if isinstance(given, Encoded) else output_value(name, declared.type, given)
    try:
        dtype = (
            BYTE_TYPES.get(code) or dtype_of(code) if code and not isinstance(given, Strings) else value.dtype
        )
    except TensmithError as error:
        raise type(error)(f"output {name!r}: {error}") from None
    if dtype is not value.dtype:
        raise ModelError(f"output {name!r} is declared as {dtype}, but is {value.dtype}")
    return value if isinstance(value, Encoded) else to_interface(value)
