"""Follows which values are strings or maps, from a model's inputs through its nodes to its outputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.protos import OpSchema, TensorProto, TypeProto, ValueInfoProto, tensor_type
from tensmith.frontend.onnx.strings import Map, Maps, Marked, StringConstants, Strings
from tensmith.frontend.onnx.tensors import SCHEMA_TYPES
from tensmith.frontend.onnx.values import Value, form_of, holds_strings
from tensmith.ir.graph.control import HOST, nested_nodes
from tensmith.ir.graph.graph import Graph
from tensmith.ir.graph.node import Node, require
from tensmith.runtime.manifest import TEXT_FUNCTION, Text, TextPort, values_name

_STRING = "tensor(string)"
# Their schemas take strings, but they would do arithmetic on the ids.
_COMPUTING = ("Col2Im", "GridSample", "Resize", "Upsample")


def type_text(value: Marked) -> str:
    """As operators' schemas spell it."""
    if isinstance(value, Strings):
        return str(form_of(value.ids)).replace("int64", "string")
    if isinstance(value, Map):
        values = _STRING if value.string_values else SCHEMA_TYPES[value.values.dtype]
        return f"map({_key_type(value)},{values})"
    if isinstance(value, Maps):
        return f"seq(map({_key_type(value)},tensor(float)))"
    return str(form_of(value))


def _key_type(value: Map | Maps) -> str:
    strings = value.string_keys if isinstance(value, Map) else isinstance(value.labels[0], str)
    return "string" if strings else "int64"


def string_operands(schema: OpSchema, operands: Sequence[object]) -> list[int]:
    places = [place for place, x in enumerate(operands) if isinstance(x, Strings)]
    if places and schema.name in _COMPUTING:
        raise UnsupportedError("it is not supported for strings")
    return places


def marked_results(schema: OpSchema, strings: Collection[int], results: Sequence[Marked]) -> list[Marked]:
    """Marks the results that take their element type from the operands at the places `strings`."""
    inputs, outputs = schema.inputs, schema.outputs
    shared = {inputs[min(place, len(inputs) - 1)].type_str for place in strings}
    # A container and its items have two type variables, but one element type.
    contains = any("seq(" in each for formal in (*inputs, *outputs) for each in formal.types)
    marked = []
    for place, result in enumerate(results):
        formal = outputs[min(place, len(outputs) - 1)]
        follows = formal.type_str in shared or (contains and any(_STRING in each for each in formal.types))
        marked.append(Strings(result) if follows and not isinstance(result, Strings | Map | Maps) else result)
    return marked


class BodyMarks:
    """Carries the marks into a node's graphs and out again. Counted from the end, the values line up."""

    def __init__(self, operands: Sequence[object]) -> None:
        self._operands = [isinstance(each, Strings) for each in operands]
        self._results: list[list[bool]] = []  # for each time that a graph was imported

    def enter(self, arguments: Sequence[Value]) -> list[Marked]:
        return _marked_from_end(arguments, self._operands)

    def leave(self, results: Sequence[Any]) -> list[Value]:
        self._results.append([isinstance(each, Strings) for each in results])
        return [*map(unmarked, results)]

    def results(self, results: Sequence[Marked]) -> list[Marked]:
        marks, *others = self._results or [[]]
        require(all(each == marks for each in others), "its branches differ in which values are strings")
        return _marked_from_end([*map(unmarked, results)], marks)


def _marked_from_end(values: Sequence[Value], marks: list[bool]) -> list[Marked]:
    padded = [False] * len(values) + marks
    return [Strings(value) if mark else value for value, mark in zip(values, padded[len(marks) :])]


def unmarked(value: Marked) -> Value:
    if isinstance(value, Map | Maps):
        raise UnsupportedError("a map cannot pass through a branch or a loop")
    return value.ids if isinstance(value, Strings) else value


def without_maps(inputs: Sequence[ValueInfoProto]) -> list[ValueInfoProto]:
    """The inputs, with two vectors in place of each map: its keys under its own name, and its values."""
    tensors = []
    for value in inputs:
        if not value.type.HasField("map_type"):
            tensors.append(value)
            continue
        declared, length = value.type.map_type, [f"len({value.name})"]
        values = declared.value_type.tensor_type.elem_type
        if declared.key_type not in (TensorProto.INT64, TensorProto.STRING) or not values:
            raise UnsupportedError(
                f"input {value.name!r}: a map must be from int64 or string to a tensor type"
            )
        tensors.append(ValueInfoProto(name=value.name, type=tensor_type(declared.key_type, length)))
        tensors.append(ValueInfoProto(name=values_name(value.name), type=tensor_type(values, length)))
    return tensors


def marked_inputs(inputs: Sequence[ValueInfoProto], values: Mapping[str, Any]) -> dict[str, Marked]:
    """Those that are strings or maps."""
    marked: dict[str, Marked] = {}
    for value in inputs:
        if value.type.HasField("map_type"):
            keys, items, declared = values[value.name], values[values_name(value.name)], value.type.map_type
            assert isinstance(keys, Node) and isinstance(items, Node)
            string_keys = declared.key_type == TensorProto.STRING
            marked[value.name] = Map(keys, items, string_keys, holds_strings(declared.value_type))
        elif holds_strings(value.type):
            marked[value.name] = Strings(unmarked(values[value.name]))
    return marked


def output_value(name: str, declared: TypeProto, value: Marked) -> Value:
    """What compiled code gives for an output, which must be text if and only if it is declared so."""
    if isinstance(value, Map):
        raise UnsupportedError(f"output {name!r} is a map, which only an input can be")
    code = declared.tensor_type.elem_type
    if code and code in TensorProto.DataType.values():  # the importer refuses any other
        fits = holds_strings(declared) == isinstance(value, Strings) and not isinstance(value, Maps)
        wanted = TensorProto.DataType.Name(code).lower()
        require(fits, f"output {name!r} is declared as {wanted}, but is {type_text(value)}")
    return value.rows if isinstance(value, Maps) else unmarked(value)


def describe_text(
    graph: Graph, inputs: Mapping[str, Marked], values: Mapping[str, Any], constants: StringConstants
) -> Text | None:
    """What the host must know to run `graph`. None if it meets no string and no map."""
    taken = {name: port for name, value in inputs.items() if (port := _port(value))}
    given = {name: port for name in graph.outputs if (port := _port(values[name]))}
    calls = any(
        node.op is HOST and node.attributes["function"] == TEXT_FUNCTION for node in nested_nodes(graph)
    )
    return Text(constants.all(), taken, given) if taken or given or calls else None


def _port(value: Marked) -> TextPort | None:
    if isinstance(value, Map):
        return TextPort(value.string_values, _key_type(value))
    if isinstance(value, Maps):
        return TextPort(False, _key_type(value), value.labels)
    return TextPort(True) if isinstance(value, Strings) else None
