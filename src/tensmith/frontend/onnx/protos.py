"""ONNX's messages and schemas. The front end takes them from here, and imports `onnx` only in rare cases."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tensmith.frontend.onnx.package_parts import load_part

_definitions: Any = load_part("onnx.onnx_cpp2py_export").defs

if TYPE_CHECKING:
    from onnx import AttributeProto as AttributeProto
    from onnx import FunctionProto as FunctionProto
    from onnx import GraphProto as GraphProto
    from onnx import ModelProto as ModelProto
    from onnx import NodeProto as NodeProto
    from onnx import SparseTensorProto as SparseTensorProto
    from onnx import TensorProto as TensorProto
    from onnx import TypeProto as TypeProto
    from onnx import ValueInfoProto as ValueInfoProto
    from onnx.defs import OpSchema as OpSchema
else:
    _messages = load_part("onnx.onnx_ml_pb2")
    AttributeProto = _messages.AttributeProto
    FunctionProto = _messages.FunctionProto
    GraphProto = _messages.GraphProto
    ModelProto = _messages.ModelProto
    NodeProto = _messages.NodeProto
    SparseTensorProto = _messages.SparseTensorProto
    TensorProto = _messages.TensorProto
    TypeProto = _messages.TypeProto
    ValueInfoProto = _messages.ValueInfoProto
    OpSchema = _definitions.OpSchema

# The field that holds each type of attribute.
ATTRIBUTE_FIELDS: dict[int, str] = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.GRAPH: "g",
    AttributeProto.TYPE_PROTO: "tp",
}
LIST_ATTRIBUTE_FIELDS: dict[int, str] = {
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.TYPE_PROTOS: "type_protos",
}


def tensor_type(element: int, shape: Sequence[int | str | None]) -> TypeProto:
    result = TypeProto()
    result.tensor_type.elem_type = element
    result.tensor_type.shape.SetInParent()
    for size in shape:
        result.tensor_type.shape.dim.add(**{"dim_param" if isinstance(size, str) else "dim_value": size})
    return result


def installed_opset() -> int:
    return int(_definitions.schema_version_map()[""][1])


def installed_schema(name: str, opset: int, domain: str = "") -> OpSchema | None:
    try:
        schema: OpSchema = _definitions.get_schema(name, opset, domain)
    except _definitions.SchemaError:
        return None
    return schema


def default_attributes(schema: OpSchema) -> dict[str, AttributeProto]:
    """Of those that have a default."""
    formals: dict[str, Any] = schema.attributes
    found = {name: AttributeProto.FromString(formal._default_value) for name, formal in formals.items()}
    return {name: default for name, default in found.items() if default.type}
