"""Checks that the time and memory of a compile grow in proportion to the number of nodes."""

import io
import resource
import subprocess
import sys
import time

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from tensmith.api.building import build
from tensmith.api.options import checked_options
from tensmith.frontend.onnx import read_model

COUNTS = 2_000, 20_000
MOST_GROWTH = 15  # for ten times the nodes
_WIDTH = 16


def tower(count: int) -> ModelProto:
    """Residual blocks of ten nodes, each with its own weights and its own shape arithmetic."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for block in range(count // 10):
        for name, shape in (("w", (_WIDTH, _WIDTH)), ("b", (_WIDTH,))):
            weights.append(
                numpy_helper.from_array(random.standard_normal(shape, np.float32), f"{name}{block}")
            )
        steps = ("MatMul x w c", "Add c b d", "Relu d e", "Softmax e f", "Shape f g", "Reshape e g h")
        for step in (*steps, "Mul h f i", "Tanh i j", "Add j x k"):
            kind, *names = (word + str(block) if word.islower() else word for word in step.split())
            nodes.append(helper.make_node(kind, names[:-1], names[-1:]))
        nodes.append(helper.make_node("Neg", [f"k{block}"], [f"x{block + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["n", _WIDTH]) for n in (0, count // 10)
    )
    graph = helper.make_graph(nodes, "tower", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def measure(count: int) -> None:
    """Print the CPU seconds of a compile, and the megabytes that it adds to the peak."""
    model = read_model(tower(count))
    start, before = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    build(model, checked_options(None, "host"), io.BytesIO(), None)
    print(time.process_time() - start, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)


def main() -> int:
    results = []
    for count in COUNTS:
        command = [sys.executable, "-m", "benchmarks.scaling", str(count)]
        seconds, megabytes = map(float, subprocess.check_output(command).split())
        print(f"{count:>6} nodes  {seconds:5.1f} s  {megabytes:5.0f} MB", flush=True)
        results.append((seconds, megabytes))
    return int(any(large > MOST_GROWTH * small for small, large in zip(*results)))


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    else:
        sys.exit(main())
