"""Compares a model with ONNX Runtime, compiled once and run at several sizes, and folded at each."""

import numpy as np
import onnxruntime
from onnx import ModelProto, helper, numpy_helper

import tensmith
from tests.frontend.onnx.models import assert_same, folded, parse

# The values that the symbolic sizes N, M and K take in turn.
SIZES = ({"N": 5, "M": 7, "K": 3}, {"N": 1, "M": 18, "K": 4}, {"N": 4, "M": 6, "K": 9})


def model_of(opset: int, inputs: str, body: str, constants: str = "") -> ModelProto:
    """The outputs are the values whose names start with y. Their types are left to be inferred."""
    model = parse(f"({inputs}) => () {f'<{constants}>' if constants else ''} {{ {body} }}", opset)
    names = [name for node in model.graph.node for name in node.output if name.startswith("y")]
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def random_feeds(model: ModelProto, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """Inputs whose names start with p are positive, and those with i are indices from -2 to 1."""
    random = np.random.default_rng(0)
    feeds = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [sizes[size.dim_param] if size.dim_param else size.dim_value for size in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind == "f":
            x = random.normal(size=shape)
        elif dtype.kind == "b" or value.name.startswith("i"):
            x = random.integers(0 if dtype.kind == "b" else -2, 2, shape)
        else:
            x = random.integers(0 if dtype.kind == "u" else -9, 10, shape)
        feeds[value.name] = np.asarray(abs(x) + 1 if value.name.startswith("p") else x).astype(dtype)
    return feeds


def check(
    opset: int, inputs: str, body: str, constants: str = "", sizes=SIZES, given=None, atol=1e-5
) -> None:
    """`given` makes, from the sizes, the inputs that cannot be random, and any further constants."""
    model = model_of(opset, inputs, body, constants)
    names = {value.name for value in model.graph.input}
    chosen = [given(**values) if given else {} for values in sizes]
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in chosen[0].items() if name not in names
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    oracle = onnxruntime.InferenceSession(model.SerializeToString(), options)
    symbolic = any(size.dim_param for value in model.graph.input for size in value.type.tensor_type.shape.dim)
    trials = [
        random_feeds(model, values) | {name: x for name, x in own.items() if name in names}
        for values, own in zip(sizes if symbolic else sizes[:1], chosen)
    ]
    with tensmith.compile(model) as program:
        for feeds in trials:
            expected = oracle.run(None, feeds)
            assert_same(program.run(feeds), expected, atol=atol)
            if (constants := folded(model, feeds)) is not None:
                assert_same(constants, expected, atol=atol)
