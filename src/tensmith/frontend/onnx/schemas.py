"""Holds nodes to ONNX's own schemas, so that a converter meets only well-formed operands and attributes."""

import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.frontend.onnx.ordering import node_name
from tensmith.frontend.onnx.protos import (
    ATTRIBUTE_FIELDS,
    LIST_ATTRIBUTE_FIELDS,
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OpSchema,
    default_attributes,
    installed_opset,
    installed_schema,
)
from tensmith.frontend.onnx.registry import (
    CUSTOM_OPERATORS,
    ML_DOMAIN,
    NEWEST_ML_OPSET,
    NEWEST_OPSET,
    OLDEST_OPSET,
    OPERATORS,
    STANDARD_DOMAINS,
    operator_name,
)
from tensmith.frontend.onnx.string_types import type_text
from tensmith.frontend.onnx.strings import Map, Maps, Marked, Strings, decoded
from tensmith.frontend.onnx.subgraphs import all_graphs
from tensmith.frontend.onnx.tensors import BYTE_TYPES, Encoded, TensorReader
from tensmith.frontend.onnx.values import Form
from tensmith.ir.graph.node import Node, require

_Option = OpSchema.FormalParameterOption
# ONNX Runtime has these before the opset that made them standard, and its optimisers write the first.
_EARLY = {"LayerNormalization": 17, "ThresholdedRelu": 10}


def find_schemas(model: ModelProto, graph: GraphProto) -> list[OpSchema | None]:
    """The schema of each node, or None for a user's operator. One error lists all that are not supported."""
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    opset = max(versions, default=1 if model.ir_version < 3 else 0)
    refused: dict[str, list[str]] = {}
    for position, node in (each for inner in all_graphs(graph) for each in enumerate(inner.node)):
        if label := _refusal(node, opset):
            refused.setdefault(label, []).append(node_name(node, position))
    if refused:
        listed = ", ".join(
            f"{label} (node {names[0]!r}{f' and {len(names) - 1} more' if names[1:] else ''})"
            for label, names in refused.items()
        )
        count = "1 operator is" if len(refused) == 1 else f"{len(refused)} operators are"
        raise UnsupportedError(f"{count} not supported: {listed}")
    schemas: list[OpSchema | None] = []
    for position, node in enumerate(graph.node):
        if operator_name(node) not in OPERATORS:
            schemas.append(None)
            continue
        if node.domain == ML_DOMAIN:
            schemas.append(_ml_schema(model, node, position))
            continue
        schema = OPERATORS[operator_name(node)].schema or _schema(node.op_type, opset)
        if schema is None:
            reason = f"does not exist in opset {opset}" if versions else "needs the standard operator set"
            raise ModelError(f"node {node_name(node, position)!r}: {node.op_type} {reason}")
        schemas.append(schema)
    return schemas


def warn_of_newer_opset(model: ModelProto) -> None:
    """An operator that is known to have changed is refused, but our schemas may be too old to tell."""
    entries = (entry for owner in (model, *model.functions) for entry in owner.opset_import)
    opset = max((entry.version for entry in entries if entry.domain in STANDARD_DOMAINS), default=0)
    if opset > (newest := min(NEWEST_OPSET, installed_opset())):
        knower = "Tensmith" if newest == NEWEST_OPSET else "the installed `onnx` package"
        warnings.warn(
            f"the model has opset {opset}, and {knower} knows opsets up to {newest}: "
            f"its operators are read as opset {newest} defines them",
            stacklevel=2,
        )


def _ml_schema(model: ModelProto, node: NodeProto, position: int) -> OpSchema:
    opset = max((entry.version for entry in model.opset_import if entry.domain == ML_DOMAIN), default=0)
    where = f"node {node_name(node, position)!r}: {node.op_type}"
    if opset > NEWEST_ML_OPSET:
        raise UnsupportedError(f"{where} is of {ML_DOMAIN} opset {opset}; the newest is {NEWEST_ML_OPSET}")
    # As in ONNX Runtime, a model that does not import the domain gets its newest opset.
    if schema := installed_schema(node.op_type, opset if opset > 0 else NEWEST_ML_OPSET, ML_DOMAIN):
        return schema
    raise ModelError(f"{where} does not exist in {ML_DOMAIN} opset {opset}")


def _refusal(node: NodeProto, opset: int) -> str | None:
    entry = OPERATORS.get(operator_name(node))
    if entry is None:
        return None if (node.domain, node.op_type) in CUSTOM_OPERATORS else str(operator_name(node)) or "''"
    if entry.schema is not None or node.domain == ML_DOMAIN:
        return None
    # An opset outside the known range is fine for the operators that are the same in it.
    schema = _schema(node.op_type, opset)
    known = _schema(node.op_type, min(max(opset, OLDEST_OPSET), NEWEST_OPSET))
    if schema is None:
        return f"{node.op_type} of opset {opset}" if opset > installed_opset() else None
    changed = known is None or known.since_version != schema.since_version
    return f"{node.op_type} of opset {opset}" if changed else None


def same_in_opsets(name: str, first: int, second: int) -> bool:
    a, b = (_schema(name, opset) for opset in (first, second))
    return (a and a.since_version) == (b and b.since_version)


@lru_cache(maxsize=1024)
def _schema(name: str, opset: int) -> OpSchema | None:
    opset = max(opset, _EARLY.get(name, 0))
    return installed_schema(name, min(max(opset, 0), installed_opset()))


def check_operands(schema: OpSchema, inputs: Sequence[Marked | Encoded | None], output_count: int) -> None:
    for what, count, least, most in (
        ("inputs", len(inputs), schema.min_input, schema.max_input),
        ("outputs", output_count, schema.min_output, schema.max_output),
    ):
        bound = f"at least {least}" if count < least else f"at most {most}"
        require(least <= count <= most, f"it has {count} {what}, but takes {bound}")
    formals = _inputs(schema)
    first_of_type: dict[str, tuple[str, object]] = {}
    for position, operand in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        if operand is None:
            require(formal.option == _Option.Optional, f"its input {formal.name} is missing")
            continue
        form = str(Form(operand.dtype)) if isinstance(operand, Encoded) else type_text(operand)
        shown = operand.dtype if isinstance(operand, Node | Encoded) else form
        require(form in formal.types, f"its input {formal.name} cannot be {shown}")
        if not formal.is_homogeneous:
            continue
        own = (
            "string"
            if isinstance(operand, Strings)
            else form
            if isinstance(operand, Map | Maps)
            else operand.dtype
        )
        name, dtype = first_of_type.setdefault(formal.type_str, (formal.name, own))
        require(
            dtype == own,
            f"its inputs {name} and {formal.name} must have one type, but are {dtype} and {own}",
        )


class _Formal(NamedTuple):
    name: str
    option: object
    types: frozenset[str]
    type_str: str
    is_homogeneous: bool


@lru_cache(maxsize=1024)
def _inputs(schema: OpSchema) -> list[_Formal]:
    return [
        _Formal(x.name, x.option, frozenset(x.types), x.type_str, x.is_homogeneous) for x in schema.inputs
    ]


def read_attributes(schema: OpSchema | None, node: NodeProto, tensors: TensorReader) -> Mapping[str, Any]:
    """The node's attributes as Python values, with the schema's defaults filled in."""
    if schema is None:
        return {attribute.name: _value(attribute, tensors) for attribute in node.attribute}
    formals, defaults = _attributes(schema)
    found = dict(defaults)
    for attribute in node.attribute:
        name = attribute.name
        require(name in formals, f"it has the unknown attribute {name!r}")
        kind: Any = formals[name].type  # its type stub leaves out that it is an enum
        require(attribute.type == int(kind), f"its attribute {name!r} must be of type {kind.name}")
        require(not attribute.ref_attr_name, f"its attribute {name!r} is a reference outside a function")
        found[name] = attribute
    for name, formal in formals.items():
        require(name in found or not formal.required, f"its attribute {name!r} is missing")
    return {name: _value(attribute, tensors) for name, attribute in found.items()}


@lru_cache(maxsize=1024)
def _attributes(schema: OpSchema) -> tuple[Mapping[str, OpSchema.Attribute], Mapping[str, AttributeProto]]:
    """With their defaults. A schema copies these out of C++ each time that it is asked."""
    return schema.attributes, default_attributes(schema)


def _value(attribute: AttributeProto, tensors: TensorReader) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR if attribute.t.data_type in BYTE_TYPES:
            return tensors.encoded(attribute.t)
        case AttributeProto.TENSOR:
            return tensors.dense(attribute.t)
        case AttributeProto.SPARSE_TENSOR:
            return tensors.sparse(attribute.sparse_tensor)
        case AttributeProto.STRING:
            return decoded(attribute.s)
        case AttributeProto.STRINGS:
            return tuple(map(decoded, attribute.strings))
    if attribute.ref_attr_name:
        raise ValueError(f"the attribute {attribute.name!r} is a reference outside a function")
    if field := LIST_ATTRIBUTE_FIELDS.get(attribute.type):
        return tuple(getattr(attribute, field))
    return getattr(attribute, ATTRIBUTE_FIELDS[attribute.type]) if attribute.type else None
