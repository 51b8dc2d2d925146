"""Recognises nodes that spell out one operator, where that operator is the more accurate."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensmith.frontend.onnx.files import ModelFile
from tensmith.frontend.onnx.protos import ModelProto, NodeProto
from tensmith.frontend.onnx.registry import operator_name

Producers = Mapping[str, NodeProto]


def recognise_idioms(model: ModelFile) -> ModelFile:
    """Make `log(sum(exp(x - max(x))))` a ReduceLogSumExp. The sum alone rounds away all but its 1."""
    nodes = model.outline.graph.node
    producers = {name: node for node in nodes for name in node.output}
    found = {position: new for position, node in enumerate(nodes) if (new := _log_sum_exp(node, producers))}
    if not found:
        return model
    outline = ModelProto()
    outline.CopyFrom(model.outline)
    for position, new in found.items():
        outline.graph.node[position].CopyFrom(new)
    return replace(model, outline=outline)


def _log_sum_exp(log: NodeProto, producers: Producers) -> NodeProto | None:
    chain = [log]
    for kind, slot in (("Log", 0), ("ReduceSum", 0), ("Exp", 0), ("Sub", 1)):
        node = chain[-1]
        if operator_name(node) != kind or len(node.input) <= slot or node.input[slot] not in producers:
            return None
        chain.append(producers[node.input[slot]])
    _, total, exp, shifted, peak = chain
    if operator_name(peak) != "ReduceMax" or peak.input[:1] != shifted.input[:1]:
        return None
    if _form(peak, producers) != _form(total, producers):
        return None
    # In every opset, ReduceLogSumExp takes its axes as ReduceMax does.
    inputs = [exp.input[0], *peak.input[1:]]
    return NodeProto(
        op_type="ReduceLogSumExp", name=log.name, input=inputs, output=log.output, attribute=peak.attribute
    )


def _form(reduction: NodeProto, producers: Producers) -> dict[str, Any]:
    """Its attributes, with the axes among them however they are given."""
    form: dict[str, Any] = {"keepdims": 1, "noop_with_empty_axes": 0}
    form |= {each.name: list(each.ints) if each.name == "axes" else each.i for each in reduction.attribute}
    for name in reduction.input[1:]:
        source = producers.get(name, NodeProto())
        values = source.attribute if operator_name(source) == "Constant" else ()
        form["axes"] = [axis for value in values for axis in (*value.ints, *value.t.int64_data)] or name
    return form
