"""What `tensmith inspect` shows of an ONNX model. Apart from the command, since ONNX is slow to import."""

import math
import os
from collections import Counter
from collections.abc import Collection
from typing import Any

from onnx import TensorProto, TypeProto, ValueInfoProto

from tensmith.api.options import Options
from tensmith.cli.display import print_programs
from tensmith.compiler.observer import Observer
from tensmith.frontend.onnx import ModelFile

_NUMPY_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"}
_DTYPES = {code: _NUMPY_NAMES.get(name, name.lower()) for name, code in TensorProto.DataType.items()}


def describe(model: ModelFile) -> dict[str, Any]:
    """What the file declares. Nothing is imported, so this works on a model that does not compile."""
    proto, graph = model.proto, model.proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    operators = Counter(f"{node.domain}.{node.op_type}".removeprefix(".") for node in graph.node)
    return {
        "producer": f"{proto.producer_name} {proto.producer_version}".strip() or "unknown",
        "nodes": len(graph.node),
        "parameters": sum(math.prod(tensor.dims) for tensor in graph.initializer),
        "opsets": {str(opset.domain or "ai.onnx"): opset.version for opset in proto.opset_import},
        "inputs": [_describe_value(value) for value in graph.input if value.name not in weights],
        "outputs": [_describe_value(value) for value in graph.output],
        "operators": dict(operators.most_common()),
    }


def _describe_value(value: ValueInfoProto) -> dict[str, Any]:
    tensor = value.type.tensor_type
    shape = [
        each.dim_value if each.HasField("dim_value") else str(each.dim_param or "?")
        for each in tensor.shape.dim
    ]
    return {
        "name": str(value.name),  # bytes, if it is not valid UTF-8
        "dtype": _type_text(value.type),
        "shape": shape if tensor.HasField("shape") else None,
    }


def _type_text(declared: TypeProto) -> str:
    if declared.HasField("sequence_type"):
        return f"sequence({_type_text(declared.sequence_type.elem_type)})"
    if declared.HasField("optional_type"):
        return f"optional({_type_text(declared.optional_type.elem_type)})"
    if declared.HasField("map_type"):
        keys = _DTYPES.get(declared.map_type.key_type, "undefined")
        return f"map({keys}, {_type_text(declared.map_type.value_type)})"
    return _DTYPES.get(declared.tensor_type.elem_type, "undefined")


class _Collector(Observer):
    def __init__(self, kinds: Collection[str]) -> None:
        self._kinds = {"assembly" if kind == "ptx" else kind: kind for kind in kinds}  # a GPU's is PTX
        self.programs: list[dict[str, str]] = []

    def wants(self, kind: str) -> bool:
        return kind in self._kinds

    def show(self, kind: str, title: str, text: str) -> None:
        if self.wants(kind):
            self.programs.append({"kind": self._kinds[kind], "title": title, "text": text})


def show_programs(model: ModelFile, options: Options, kinds: Collection[str], as_json: bool) -> None:
    """Compile afresh, since the cache keeps only machine code, and print the stages asked for."""
    from tensmith.api.building import build

    collector = _Collector(kinds)
    try:
        with open(os.devnull, "wb") as nowhere:
            build(model, options, nowhere, collector)
    finally:  # what came before a failure is what explains it
        print_programs(collector.programs, as_json)
