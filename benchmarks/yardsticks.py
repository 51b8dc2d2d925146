"""The errors that `fast` and `int8` are held to: those of other ways to round the same model.

They take minutes to find and depend only on ONNX Runtime, so each is kept beside the models.
"""

import json
import os
import statistics
import tempfile
from copy import copy
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks import models
from benchmarks.engines import Run, onnxruntime_session, relative_error
from benchmarks.race import Contestant

SEEDS = range(8)
CALIBRATION_SEEDS = range(100, 108)
CONVOLUTIONAL = ("resnet50", "mobilenetv2")  # for which ONNX Runtime advises its static quantiser
SHARES = {"bfloat16 operands": 1.0, "dynamic int8": 0.5, "static int8": 1.0}  # of its error that is allowed


@dataclass(frozen=True)
class Yardstick:
    name: str
    error: float  # the mean over `SEEDS` of the relative L2 distance from the float model

    @property
    def allowed_error(self) -> float:
        return SHARES[self.name] * self.error


def yardstick_for(model: str, precision: str) -> Yardstick:
    quantiser = "static int8" if model in CONVOLUTIONAL else "dynamic int8"
    name, file = (
        "bfloat16 operands" if precision == "fast" else quantiser,
        models.folder() / "yardsticks.json",
    )
    known = json.loads(file.read_text()) if file.exists() else {}
    key = f"{model}, {name}, {len(SEEDS)} inputs, ONNX Runtime {version('onnxruntime')}"
    if key not in known:
        with Contestant(partial(_measure, model, name)) as contestant:
            known[key] = contestant.output
        file.write_text(json.dumps(known, indent=2) + "\n")
    return Yardstick(name, known[key])


def _measure(model: str, name: str) -> Run:
    with tempfile.TemporaryDirectory(dir=models.folder()) as folder:
        if name == "bfloat16 operands":
            rounded = with_rounded_operands(model)
        else:
            file = Path(folder, "model.onnx")
            (quantise_statically if name == "static int8" else _quantise_dynamically)(model, file)
            rounded = onnxruntime_session(file, 0, {})
    sessions = rounded, onnxruntime_session(models.path(model), 0, {})
    answers = ([each.run(None, models.feeds(model, seed))[0] for each in sessions] for seed in SEEDS)
    return lambda: statistics.mean(relative_error(*pair) for pair in answers)


def with_rounded_operands(name: str) -> Any:
    """The model in ONNX Runtime, with each product's operands rounded to bfloat16."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    import onnxruntime
    from onnx.helper import make_node

    model, nodes = onnx.load(models.path(name)), []
    if model.opset_import[0].version < 13:  # which has no bfloat16
        model = onnx.version_converter.convert_version(model, 13)
    for number, node in enumerate(model.graph.node):
        for place in (0, 1) if node.op_type in ("Conv", "Gemm", "MatMul") else ():
            narrow, wide = f"narrow {number} {place}", f"wide {number} {place}"
            nodes.append(make_node("Cast", [node.input[place]], [narrow], to=onnx.TensorProto.BFLOAT16))
            nodes.append(make_node("Cast", [narrow], [wide], to=onnx.TensorProto.FLOAT))
            node.input[place] = wide
        nodes.append(copy(node))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def quantise_statically(name: str, file: Path) -> None:
    """In the QDQ form, with a scale for each channel of a weight."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization import QuantType, quantize_static

    samples = (models.feeds(name, seed) for seed in CALIBRATION_SEEDS)
    reader = SimpleNamespace(get_next=lambda: next(samples, None))
    quantize_static(models.path(name), file, reader, per_channel=True, activation_type=QuantType.QUInt8)


def _quantise_dynamically(name: str, file: Path) -> None:
    """At its most accurate: only the matmuls, with a scale for each channel of a weight."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(models.path(name))
    del model.graph.value_info[:]  # it transposes weights, and would find their declared shapes wrong
    quantize_dynamic(model, file, op_types_to_quantize=["MatMul"], per_channel=True)
