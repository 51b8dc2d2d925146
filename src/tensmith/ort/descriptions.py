"""A model's inputs, outputs and metadata, as ONNX Runtime spells them."""

from dataclasses import dataclass
from typing import Self

from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto


def tensor_type_text(code: int) -> str:
    return f"tensor({TensorProto.DataType.Name(code).lower()})"


def _type_text(declared: TypeProto) -> str:
    if declared.HasField("sequence_type"):
        return f"seq({_type_text(declared.sequence_type.elem_type)})"
    if declared.HasField("optional_type"):
        return f"optional({_type_text(declared.optional_type.elem_type)})"
    if declared.HasField("map_type"):
        keys = TensorProto.DataType.Name(declared.map_type.key_type).lower()
        return f"map({keys},{_type_text(declared.map_type.value_type)})"
    return tensor_type_text(declared.tensor_type.elem_type)


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]  # None is a size with no name

    @classmethod
    def _declared(cls, value: ValueInfoProto) -> Self:
        inner = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
        shape = [
            size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or None
            for size in inner.tensor_type.shape.dim
        ]
        return cls(value.name, _type_text(value.type), shape)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def _of(cls, model: ModelProto) -> Self:
        return cls(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version if model.HasField("model_version") else 2**63 - 1,
            {entry.key: entry.value for entry in model.metadata_props},
        )
