"""Peak memory of compiling a made-up model with over 2 GB of weights: `python -m benchmarks.large_model`.

It needs 5 GB in the temporary folder, and deletes what it writes.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

import tensmith

WIDTH, LAYERS = 4096, 36
LAYER_BYTES = 4 * WIDTH * WIDTH
MOST_RATIO = 1.5


def generate(path: Path, x: np.ndarray) -> np.ndarray:
    """Write a stack of dense layers with external data, and give NumPy's result for `x`."""
    random, nodes, weights = np.random.default_rng(0), [], []
    with (path.parent / "weights.bin").open("wb") as file:
        for layer in range(LAYERS):
            matrix = (random.random((WIDTH, WIDTH), "float32") - 0.5) * (12 / WIDTH) ** 0.5
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=matrix.shape)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (("location", "weights.bin"), ("offset", file.tell()), ("length", LAYER_BYTES)):
                weight.external_data.add(key=key, value=str(value))
            file.write(matrix.data)
            weights.append(weight)
            nodes.append(
                helper.make_node("Gemm", [f"x{layer}", weight.name], [f"y{layer}"], transB=layer % 2)
            )
            nodes.append(helper.make_node("Tanh", [f"y{layer}"], [f"x{layer + 1}"]))
            x = np.tanh(x @ (matrix.T if layer % 2 else matrix))
    first, last = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["rows", WIDTH]) for n in (0, LAYERS)
    )
    onnx.save(helper.make_model(helper.make_graph(nodes, "large", [first], [last], weights)), path)
    return x


def main() -> None:
    x = np.random.default_rng(1).standard_normal((17, WIDTH), "float32")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENSMITH_CACHE_DIR"], path = folder, Path(folder) / "large.onnx"
        expected, start = generate(path, x), time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", "import sys, tensmith; tensmith.compile(sys.argv[1])", path], check=True
        )
        seconds, peak = (
            time.perf_counter() - start,
            resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024,
        )
        with tensmith.compile(path) as model:
            for rows in (1, 4, 17):
                np.testing.assert_allclose(
                    model.run({"x0": x[:rows]})[0], expected[:rows], rtol=1e-4, atol=1e-5
                )
    size = LAYERS * LAYER_BYTES
    print(
        f"{size / 1e9:.2f} GB of weights compiled in {seconds:.1f} s, peaking at {peak / size:.2f} times that"
    )
    if peak > MOST_RATIO * size:
        raise SystemExit(f"the peak is over {MOST_RATIO} times the weights")


if __name__ == "__main__":
    main()
