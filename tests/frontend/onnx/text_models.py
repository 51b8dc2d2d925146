"""Builds models with strings and maps, and holds them to ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import tensmith

# Each would be changed by a C string, by NumPy's `U` dtype, or by a change of encoding or normal form.
AWKWARD = ["", "a\0b", "a\0", "a", "é", "e\u0301", "\U0001f600", " a "]


def parse(graph: str, ml: int = 4) -> onnx.ModelProto:
    opsets = f'"": 21, "ai.onnx.ml": {ml}, "com.microsoft": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> g {graph}")


def texts(items) -> np.ndarray:
    return np.array(items, object)


def assert_equal(got, wanted) -> None:
    assert type(got) is type(wanted)
    if isinstance(wanted, list):
        for own, right in zip(got, wanted, strict=True):
            assert_equal(own, right)
    elif isinstance(wanted, dict):
        assert got == wanted and {*map(type, got.values())} == {float}
    elif wanted is not None and wanted.dtype == object:
        assert (got.dtype, got.shape, got.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist())
        assert {*map(type, got.flat)} <= {str}
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


def agrees(model: onnx.ModelProto, *cases) -> None:
    oracle = onnxruntime.InferenceSession(model.SerializeToString())
    with tensmith.compile(model) as program:
        for feeds in cases:
            assert_equal(program.run(feeds), oracle.run(None, feeds))
