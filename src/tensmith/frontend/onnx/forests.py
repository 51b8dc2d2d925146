"""Reads and checks the attributes of tree ensembles, in both of ONNX's encodings."""

from collections.abc import Callable

import numpy as np

from tensmith.base.errors import ModelError
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.ir.graph.node import Node, require
from tensmith.ops.trees.forest import Forest, Mode, Table

_MODES = {"LEAF" if mode is Mode.LEAF else f"BRANCH_{mode.name}": int(mode) for mode in Mode}
del _MODES["BRANCH_MEMBER"]
_MOST_FEATURES = _MOST_TARGETS = 1 << 31


def floats(call: OnnxCall, name: str) -> Table:
    """An attribute that is a list or a tensor, or has a twin that is a tensor."""
    listed, tensor = call.get(name, ()), call.get(f"{name}_as_tensor")
    require(tensor is None or not listed, f"it has both {name} and {name}_as_tensor")
    given = listed if tensor is None else tensor
    values = np.asarray(given.data if isinstance(given, Node) else given).ravel()
    is_double = values.dtype == np.float64 and not isinstance(given, tuple)
    return values.astype(np.float64 if is_double else np.float32)


def _columns(call: OnnxCall, *names: str, **others: Table) -> list[Table]:
    """Lists of integers, and then the `others`. All must have one length."""
    columns = {name: np.array(call.get(name, ()), np.int64) for name in names} | others
    first, count = names[0], len(columns[names[0]])
    for name, column in columns.items():
        require(len(column) == count, f"its {name} has {len(column)} entries, but its {first} has {count}")
    return list(columns.values())


def _missing_is_true(call: OnnxCall, count: int) -> Table:
    flags = call.get("nodes_missing_value_tracks_true") or (0,) * count
    require(len(flags) == count, f"its nodes_missing_value_tracks_true has {len(flags)} entries, not {count}")
    return np.asarray(np.array(flags, np.int64) != 0)


def _refuse_any(wrong: Table, explain: Callable[[int], str]) -> None:
    if wrong.any():
        raise ModelError(explain(int(wrong.argmax())))


def _require_below(values: Table, limit: Table | int, name: str) -> None:
    _refuse_any(
        (values < 0) | (values >= limit),
        lambda at: f"its {name}[{at}] is {values[at]}, which is out of range",
    )


def _widened(x: Node, values: Table) -> Table:
    return values.astype(np.float64) if x.dtype.numpy == np.float64 else values


def _checked(forest: Forest, x: Node, target_ids: str) -> Forest:
    require(0 < forest.targets < _MOST_TARGETS, f"it cannot have {forest.targets} targets")
    features = x.shape[1] if isinstance(x.shape[1], int) else _MOST_FEATURES
    _refuse_any(
        ~forest.is_leaf & ((forest.features < 0) | (forest.features >= features)),
        lambda at: (
            f"{forest.describe(at)} reads feature {forest.features[at]}, which is out of range for {x}"
        ),
    )
    _require_below(forest.vote_targets, forest.targets, target_ids)
    return forest


def forest_by_ids(call: OnnxCall, x: Node, prefix: str, targets: int) -> Forest:
    """The older encoding, where a node is known by its tree's id and its own, and a root comes first."""
    names = call.get("nodes_modes", ())
    modes = np.array([_MODES.get(name, -1) for name in names], np.int64)
    _refuse_any(modes < 0, lambda at: f"its nodes_modes has the unknown mode {names[at]!r}")
    lists = (f"nodes_{name}ids" for name in ("tree", "node", "feature", "truenode", "falsenode"))
    trees, ids, features, *sides, _, thresholds = _columns(
        call, *lists, nodes_modes=modes, nodes_values=floats(call, "nodes_values")
    )
    lists = (f"{prefix}_{name}ids" for name in ("tree", "node", ""))
    weights = {f"{prefix}_weights": floats(call, f"{prefix}_weights")}
    vote_trees, vote_ids, vote_targets, vote_weights = _columns(call, *lists, **weights)
    require(len(trees) > 0, "it has no nodes")

    def describe(node: int) -> str:
        return f"node {ids[node]} of tree {trees[node]}"

    (tree_ids, roots), node_ids = np.unique(trees, return_index=True), np.unique(ids)

    def code(tree: Table, node: Table) -> Table:
        return np.asarray(np.searchsorted(tree_ids, tree) * len(node_ids) + np.searchsorted(node_ids, node))

    codes = code(trees, ids)
    order = np.argsort(codes, kind="stable")
    codes = codes[order]
    _refuse_any(codes[1:] == codes[:-1], lambda at: f"{describe(order[at])} is listed twice")

    def find(tree: Table, node: Table) -> Table:
        """Positions, with -1 for what is not there."""
        found = order[np.minimum(np.searchsorted(codes, code(tree, node)), len(codes) - 1)]
        return np.where((trees[found] == tree) & (ids[found] == node), found, -1)

    is_leaf, wanted = modes == Mode.LEAF, np.column_stack(sides)
    children = np.where(is_leaf[:, None], 0, find(trees[:, None], wanted))
    _refuse_any(
        children.ravel() < 0,
        lambda at: f"{describe(at // 2)} has the child {wanted.flat[at]}, which is not in that tree",
    )
    leaves = find(vote_trees, vote_ids)
    _refuse_any(
        leaves < 0,
        lambda at: f"it has a weight for node {vote_ids[at]} of tree {vote_trees[at]}, which is missing",
    )
    kept = is_leaf[leaves]  # old exporters gave weights to branches too
    forest = Forest(
        np.sort(roots),
        modes,
        features,
        _widened(x, thresholds),
        _missing_is_true(call, len(modes)),
        children,
        {},
        leaves[kept],
        vote_targets[kept],
        _widened(x, vote_weights[kept]),
        targets,
        describe,
    )
    return _checked(forest, x, f"{prefix}_ids")


def forest_by_positions(call: OnnxCall, x: Node) -> Forest:
    """The encoding of opset 5, with branches and leaves in lists of their own. Here the leaves come last."""
    lists = (
        f"nodes_{name}" for name in ("featureids", "truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    )
    features, *sides, modes, splits = _columns(
        call,
        *lists,
        nodes_modes=floats(call, "nodes_modes").astype(np.int64),
        nodes_splits=floats(call, "nodes_splits"),
    )
    targets, weights = _columns(call, "leaf_targetids", leaf_weights=floats(call, "leaf_weights"))
    branches, leaves, roots = len(features), len(targets), np.array(call["tree_roots"], np.int64)
    _require_below(modes, Mode.LEAF, "nodes_modes")
    _require_below(roots, branches, "tree_roots")
    children = []
    for name, places, is_leaf in zip(("nodes_truenodeids", "nodes_falsenodeids"), sides[::2], sides[1::2]):
        _require_below(places, np.where(is_leaf, leaves, branches), name)
        children.append(np.where(is_leaf, branches + places, places))

    splits = _widened(x, splits)
    values, owners = (
        floats(call, "membership_values").astype(splits.dtype),
        np.flatnonzero(modes == Mode.MEMBER),
    )
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)  # a NaN ends each
    sets = sets if sets[-1].size else sets[:-1]
    require(len(sets) == len(owners), f"its membership_values has {len(sets)} sets for {len(owners)} nodes")

    def with_leaves(column: Table, fill: int = 0) -> Table:
        return np.concatenate([column, np.full((leaves, *column.shape[1:]), fill, column.dtype)])

    forest = Forest(
        roots,
        with_leaves(modes, Mode.LEAF),
        with_leaves(features),
        with_leaves(splits),
        with_leaves(_missing_is_true(call, branches)),
        with_leaves(np.column_stack(children)),
        dict(zip(owners.tolist(), sets)),
        branches + np.arange(leaves),
        targets,
        _widened(x, weights),
        call.get("n_targets", int(targets.max(initial=0)) + 1),
        "node {}".format,
    )
    return _checked(forest, x, "leaf_targetids")
