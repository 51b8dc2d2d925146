"""Builds models of one `ai.onnx.ml` node, and seeded forests for them."""

import numpy as np
from onnx import ModelProto, helper

ORDERED = ("LEQ", "LT", "GTE", "GT")
# Thresholds and features both come from here, so that ties are common.
GRID = np.array([-np.inf, -2, -1, -1e-40, -0.0, 0, 1e-40, 0.1, 1, 2, 3, np.inf])


def model_of(operator: str, dtype=np.float32, shape=("n", 5), opset: int = 3, **attributes) -> ModelProto:
    outputs = ["label", "y"] if operator.endswith("Classifier") else ["y"]
    node = helper.make_node(operator, ["x"], outputs, "model", domain="ai.onnx.ml", **attributes)
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
    graph = helper.make_graph([node], "g", [x], [*map(helper.make_empty_tensor_value_info, outputs)])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def forest(trees, leaves, votes, prefix="target", modes=ORDERED, weights=(-1, 1), seed=0) -> dict:
    """The attributes of the older encoding. `votes(tree, random)` gives a leaf's targets."""
    random, nodes, given = np.random.default_rng(seed), [], []
    for tree in range(trees):
        ends, sides = [0], {}
        for step in range(random.integers(leaves // 2, leaves + 1) - 1):
            sides[ends.pop(random.integers(len(ends)))] = 2 * step + 1, 2 * step + 2
            ends += [2 * step + 1, 2 * step + 2]
        for node in range(len(ends) + len(sides)):
            mode = f"BRANCH_{modes[random.integers(len(modes))]}" if node in sides else "LEAF"
            test = random.integers(5), GRID[random.integers(len(GRID))], random.integers(2)
            nodes.append((tree, node, mode, *sides.get(node, (0, 0)), *test))
        given += [(tree, leaf, k, random.uniform(*weights)) for leaf in ends for k in votes(tree, random)]
    names = ["treeids", "nodeids", "modes", "truenodeids", "falsenodeids", "featureids", "values"]
    names = [f"nodes_{name}" for name in (*names, "missing_value_tracks_true")]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return {name: np.array(column).tolist() for name, column in zip(names, [*zip(*nodes), *zip(*given)])}


def rows(count: int, dtype=np.float32) -> dict[str, np.ndarray]:
    values = [*GRID, np.nan] if np.dtype(dtype).kind == "f" else range(-3, 5)
    return {"x": np.random.default_rng(count).choice(values, (count, 5)).astype(dtype)}
