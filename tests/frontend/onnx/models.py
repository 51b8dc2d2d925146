"""Builds small ONNX models, and runs them each way that Tensmith can compute a value."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, numpy_helper

import tensmith
from tensmith.frontend.onnx import import_model, read_model
from tensmith.ir.graph.evaluate import evaluate
from tensmith.ir.graph.graph import Graph, verify

Feeds = Mapping[str, np.ndarray]


def parse(graph: str, opset: int = 20, ir_version: int = 9) -> ModelProto:
    """A model from a graph in ONNX's text syntax, without its name."""
    return onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> g {graph}')


def imported(source, shapes=None) -> Graph:
    graph = import_model(read_model(source), shapes)
    verify(graph)
    return graph


def with_defaults(model: ModelProto, feeds: Feeds) -> ModelProto:
    """Give the fed inputs defaults. Those that decide a shape are then constants; the rest stay inputs."""
    result = ModelProto()
    result.CopyFrom(model)
    result.ir_version = max(model.ir_version, 4)
    kept = [tensor for tensor in model.graph.initializer if tensor.name not in feeds]
    del result.graph.initializer[:]
    result.graph.initializer.extend([*kept, *(numpy_helper.from_array(x, name) for name, x in feeds.items())])
    return result


def with_constants(model: ModelProto, feeds: Feeds) -> ModelProto:
    result = with_defaults(model, feeds)
    del result.graph.input[:]
    return result


def folded(model: ModelProto, feeds: Feeds) -> list[np.ndarray] | None:
    """The outputs as constant folding computes them. None if they need generated code or the host."""
    graph = imported(with_constants(model, feeds))
    if graph.text or any(node.is_routine or node.is_control for node in graph.nodes):
        return None
    return [evaluate(graph.outputs[value.name]) for value in model.graph.output]


def compiled(model: ModelProto, feeds: Feeds) -> list[np.ndarray]:
    """Feeds whose inputs have become constants are left out."""
    names = {node.name for node in imported(model).inputs}
    with tensmith.compile(model) as program:
        return program.run({name: x for name, x in feeds.items() if name in names})


def assert_same(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], rtol=1e-4, atol=1e-5) -> None:
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for got, wanted in zip(actual, expected):
        if wanted.dtype.kind in "biuO":
            np.testing.assert_array_equal(got, wanted)
        else:
            np.testing.assert_allclose(got.astype(np.float64), wanted.astype(np.float64), rtol, atol)


def numbers(*shape: int) -> np.ndarray:
    """The same for the same shape."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def agrees(model: ModelProto, *cases: Feeds) -> None:
    """Compile once, and hold the outputs of each case, lists included, to ONNX Runtime's."""
    oracle = onnxruntime.InferenceSession(model.SerializeToString())
    with tensmith.compile(model) as program:
        for case in cases:
            feeds = {name: x if isinstance(x, list) else np.asarray(x) for name, x in case.items()}
            for got, wanted in zip(program.run(feeds), oracle.run(None, feeds), strict=True):
                assert isinstance(got, list) == isinstance(wanted, list)
                assert_same(*((got, wanted) if isinstance(got, list) else ([got], [wanted])))
