"""Replaces a call of a function with the function's body: a model's own, or one that ONNX defines."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.frontend.onnx.files import ModelFile
from tensmith.frontend.onnx.ordering import node_name
from tensmith.frontend.onnx.protos import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OpSchema,
    TypeProto,
    default_attributes,
    tensor_type,
)
from tensmith.frontend.onnx.registry import NEWEST_OPSET
from tensmith.frontend.onnx.schemas import same_in_opsets
from tensmith.frontend.onnx.subgraphs import MOST_NODES, subgraphs
from tensmith.frontend.onnx.tensors import TYPE_CODES
from tensmith.ir.expr.size import Poly
from tensmith.ir.graph.node import Node, require

DEEPEST_CALLS = 64

_instances = itertools.count()


def inline_functions(model: ModelFile) -> ModelFile:
    """The same model, with no calls of its own functions."""
    if not model.outline.functions:
        return model
    flat = ModelProto()
    flat.CopyFrom(model.outline)
    inliner = _Inliner(flat)
    if inliner.count(flat.graph.node, ()) > MOST_NODES:
        raise UnsupportedError(f"the model's functions expand to more than {MOST_NODES:,} nodes")
    inliner.inline(flat.graph)
    return replace(model, outline=flat)


def standard_body(node: NodeProto, schema: OpSchema, operands: Sequence[Node | None]) -> ModelProto:
    """What ONNX defines `node` to be, as a model whose nodes read its inputs and write its outputs."""
    call = NodeProto()
    call.CopyFrom(node)
    given = {attribute.name for attribute in node.attribute}
    call.attribute.extend(each for name, each in default_attributes(schema).items() if name not in given)
    types = [(TypeProto() if x is None else _type_of(x)).SerializeToString() for x in operands]
    versions = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max(each for each in versions if each <= NEWEST_OPSET)
    build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
    function = FunctionProto.FromString(build(version, call.SerializeToString(), types))
    if not function.node and any(isinstance(size, Poly) for x in operands if x for size in x.shape):
        raise UnsupportedError("ONNX cannot define it for these symbolic sizes: pin them in `shapes`")
    require(len(function.node) > 0, "ONNX defines no result for these operands and attributes")
    graph = GraphProto(node=_instantiate(function, call, node.name))
    return ModelProto(graph=graph, opset_import=function.opset_import)


def _type_of(x: Node) -> TypeProto:
    return tensor_type(TYPE_CODES[x.dtype], [size if isinstance(size, int) else None for size in x.shape])


class _Inliner:
    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._counts: dict[int, int] = {}

    def _callee(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def count(self, nodes: Sequence[NodeProto], callers: tuple[int, ...]) -> int:
        """How many nodes inlining will make, calls included. Also checks each function that is reached."""
        total = len(nodes)
        for node in nodes:
            total += sum(self.count(graph.node, callers) for graph in subgraphs(node))
            if (function := self._callee(node)) is None:
                continue
            require(id(function) not in callers, f"the function {function.name!r} calls itself")
            if len(callers) >= DEEPEST_CALLS:
                raise UnsupportedError(f"functions are nested more than {DEEPEST_CALLS} deep")
            if id(function) not in self._counts:
                self._adopt_opsets(function)
                self._counts[id(function)] = self.count(function.node, (*callers, id(function)))
            total += self._counts[id(function)]
        return total

    def _adopt_opsets(self, function: FunctionProto) -> None:
        versions = {entry.domain: entry.version for entry in self._model.opset_import}
        for entry in function.opset_import:
            if entry.domain not in versions:
                self._model.opset_import.append(entry)
            elif entry.domain == "":
                for node in function.node:
                    if not node.domain and not same_in_opsets(node.op_type, entry.version, versions[""]):
                        raise ModelError(
                            f"the function {function.name!r} uses {node.op_type} of opset {entry.version}, "
                            f"which differs from that of the model's opset {versions['']}"
                        )

    def inline(self, graph: GraphProto) -> None:
        pending = [(node, node_name(node, position)) for position, node in enumerate(graph.node)][::-1]
        done = []
        for _ in range(MOST_NODES):  # a graph passed as an attribute can hide calls from `count`
            if not pending:
                break
            node, name = pending.pop()
            if function := self._callee(node):
                pending += ((inner, inner.name) for inner in reversed(_instantiate(function, node, name)))
            else:
                node.name = name
                done.append(node)
        if pending:
            raise UnsupportedError(f"the model's functions expand to more than {MOST_NODES:,} nodes")
        del graph.node[:]
        graph.node.extend(done)
        for node in graph.node:
            for inner in subgraphs(node):
                self.inline(inner)


def _instantiate(function: FunctionProto, call: NodeProto, name: str) -> list[NodeProto]:
    """The body's nodes, on the call's values and attributes, with new names for all their own values."""
    fits = len(call.input) <= len(function.input) and len(call.output) <= len(function.output)
    require(fits, f"node {name!r} has more inputs or outputs than the function {function.name!r}")
    prefix = f"{name}\0{next(_instances)}/"
    values: dict[str, str] = {"": "", **dict(itertools.zip_longest(function.input, call.input, fillvalue=""))}
    attributes = {each.name: each for each in (*function.attribute_proto, *call.attribute)}

    def rename(value: str) -> str:
        return values.get(value, f"{prefix}{value}")

    def bind(graph: GraphProto) -> None:
        sparse = (tensor.values for tensor in graph.sparse_initializer)
        for declared in (*graph.input, *graph.output, *graph.initializer, *sparse):
            declared.name = rename(declared.name)
        for position, node in enumerate(graph.node):
            node.name = f"{name}/{node_name(node, position)}"
            node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
            for inner in subgraphs(node):
                bind(inner)
            _resolve_references(node, attributes)

    body = GraphProto(node=function.node)
    bind(body)
    # Copies, since a function may give one value twice, or give back an input.
    copies = [
        NodeProto(op_type="Identity", input=[rename(formal)], output=[actual], name=name or None)
        for formal, actual in zip(function.output, call.output)
        if actual
    ]
    return [*body.node, *copies]


def _resolve_references(node: NodeProto, given: dict[str, AttributeProto]) -> None:
    """An attribute that refers to one that the call lacks is left out."""
    for position, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[position]
