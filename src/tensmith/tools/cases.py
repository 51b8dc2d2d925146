"""Cuts the nodes that diverge out of their model, as a small one for a bug report."""

import io
from collections.abc import Collection, Mapping

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, external_data_helper, helper, numpy_helper

from tensmith.base.npz import write_arrays
from tensmith.frontend.onnx.subgraphs import all_graphs
from tensmith.ir.expr.size import Poly
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import FRESH_PREFIX
from tensmith.tools.dissection import Array, Dissection, plain_name
from tensmith.tools.excerpts import Finding, in_order


def case_files(
    model: Dissection, reference: Mapping[str, Array], varying: Collection[Node], finding: Finding
) -> dict[str, bytes]:
    """The model, its inputs and the reference's output. Weights stay constants, and sizes stay symbolic."""
    known, steps = {**reference, **model.feeds}, set(finding.steps)
    needed: set[str] = set()
    pending = list(steps)
    while pending:
        for name in pending.pop().inputs:
            step = model.producers.get(name)
            if step is None or (step not in steps and name in known):
                needed.add(name)
            elif step not in steps:
                steps.add(step)
                pending.append(step)
    operands = sorted(name for name in needed if model.producers.get(name) not in steps)
    inputs = {name: known[name] for name in operands if name in known and model.values[name] in varying}
    weights = [_weight(model, name, known.get(name)) for name in operands if name not in inputs]
    output, outline = finding.difference.tensor, model.file.outline
    nodes = [step.proto for step in in_order(steps)]
    graph = helper.make_graph(
        nodes, "case", [_declared(model, x) for x in inputs], [_declared(model, output)], weights
    )
    for node, step in zip(graph.node, in_order(steps)):
        node.name = step.name
    for each in all_graphs(graph):
        for value in (*each.input, *each.output, *each.initializer):
            value.name = plain_name(value.name)
        for names in (names for node in each.node for names in (node.input, node.output)):
            names[:] = list(map(plain_name, names))
    proto = ModelProto(ir_version=max(outline.ir_version, 4), opset_import=outline.opset_import, graph=graph)
    return {
        "model.onnx": proto.SerializeToString(),
        "inputs.npz": _npz(inputs),
        "expected.npz": _npz({output: reference[output]}),
    }


def _declared(model: Dissection, name: str) -> ValueInfoProto:
    node = model.values[name]
    shape = [size if isinstance(size, int) else _size_name(size) for size in node.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype.numpy), shape)


def _size_name(size: Poly) -> str:
    """An unnamed size's own name could be given to another when the case is imported."""
    return str(size).replace(FRESH_PREFIX, "found")


def _weight(model: Dissection, name: str, array: Array | None) -> TensorProto:
    file = model.file
    for place, stored in enumerate(file.outline.graph.initializer):
        if stored.name == name:  # as it was stored, which may be in fewer bits than any array has
            tensor = TensorProto()
            tensor.CopyFrom(stored)
            if file.weights and (raw := file.weights[place]) is not None:
                tensor.raw_data = bytes(raw)
            if external_data_helper.uses_external_data(tensor):
                external_data_helper.load_external_data_for_tensor(tensor, str(file.folder))
            return tensor
    return numpy_helper.from_array(np.asarray(model.values[name].data if array is None else array), name)


def _npz(arrays: Mapping[str, Array]) -> bytes:
    file = io.BytesIO()
    write_arrays(file, {plain_name(name): array for name, array in arrays.items()})
    return file.getvalue()
