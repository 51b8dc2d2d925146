"""Tiny ONNX models, and a way to run Python afresh, for the tests of the public interface."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def parse(graph: str, **weights: np.ndarray) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20, "custom" : 1]> {graph}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, name) for name, array in weights.items()
    )
    return model


def scaler(factor: float = 2) -> onnx.ModelProto:
    """Gives `y = factor * x` and `z = -x`."""
    graph = "g (float[n, 3] x) => (float[n, 3] y, float[n, 3] z) { y = Mul(x, w) z = Neg(x) }"
    return parse(graph, w=np.full(3, factor, np.float32))


def lookup(rows: int = 5) -> onnx.ModelProto:
    """Gives `y = (ids + offsets) * 10` through a table, so ids are checked against `rows`."""
    graph = """g (int64[n] ids, int64[n] offsets) => (float[n] y) {
        i = Add(ids, offsets)
        [embed] y = Gather(table, i)
    }"""
    return parse(graph, table=10 * np.arange(rows, dtype=np.float32))


def save(model: onnx.ModelProto, path: Path, external: str | None = None) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if external:
        (path.parent / external).unlink(missing_ok=True)  # or ONNX appends to it
    onnx.save(model, path, save_as_external_data=bool(external), location=external, size_threshold=0)
    return path


def run_python(code: str, *arguments: object) -> str:
    """What `code` prints in a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
