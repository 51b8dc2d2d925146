"""Tree ensembles."""

import math
from dataclasses import replace

import numpy as np

from tensmith.base.dtypes import boolean, float32
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.forests import floats, forest_by_ids, forest_by_positions
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.scores import (
    TRANSFORMS,
    Classified,
    as_rows,
    best,
    both_classes,
    class_labels,
    exceeds,
    label_of,
    transformed,
)
from tensmith.ir.graph.node import Node, constant, require
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, div, neg, where
from tensmith.ops.movement import concat, sliced
from tensmith.ops.precision import convert
from tensmith.ops.trees.forest import Forest, Table
from tensmith.ops.trees.kernel import forest_scores
from tensmith.ops.trees.tables import always_scored

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # as TreeEnsemble numbers them


def _scored(x: Node, forest: Forest) -> Node:
    """Whether each target gets a vote. It is a constant unless that may depend on the row."""
    always = always_scored(forest)
    if always[forest.vote_targets].all():
        return constant(always[None], boolean)
    ones = np.ones(len(forest.vote_weights), np.float32)
    return exceeds(forest_scores(x, replace(forest, vote_weights=ones), "sum"), 0)


def _where(condition: Node, a: Node, b: Node) -> Node:
    """`a` has the result's shape."""
    return a if condition.data is not None and condition.data.all() else where(condition, a, b)


def _aggregated(x: Node, forest: Forest, aggregate: str, base: Table) -> Node:
    """A target with no vote is 0. ONNX Runtime adds its base value only if it is the only target."""
    scores = forest_scores(x, forest, "min" if aggregate == "MIN" else "max" if aggregate == "MAX" else "sum")
    if aggregate == "AVERAGE":
        scores = div(scores, scalar(len(forest.roots), scores.dtype))
    if aggregate not in ("MIN", "MAX") and (forest.targets == 1 or not base.any()):
        return _plus(scores, base)
    unscored = scalar(float(base.sum()) if forest.targets == 1 else 0, scores.dtype)
    return _where(_scored(x, forest), _plus(scores, base), unscored)


def _plus(scores: Node, base: Table) -> Node:
    return add(scores, constant(base, scores.dtype)) if base.any() else scores


@converts("ai.onnx.ml.TreeEnsemble")
def tree_ensemble(call: OnnxCall, x: Node) -> Node:
    x = as_rows(x)
    aggregate = _AGGREGATES[call.choice("aggregate_function", *range(len(_AGGREGATES)))]
    transform = TRANSFORMS[call.choice("post_transform", *range(len(TRANSFORMS)))]
    scores = _aggregated(x, forest_by_positions(call, x), aggregate, base=np.zeros(0))
    return convert(transformed(scores, transform), x.dtype)


@converts("ai.onnx.ml.TreeEnsembleRegressor")
def tree_ensemble_regressor(call: OnnxCall, x: Node) -> Node:
    x, base = as_rows(x), floats(call, "base_values")
    forest = forest_by_ids(call, x, "target", call.get("n_targets", 0))
    require(len(base) in (0, forest.targets), f"it has {len(base)} base_values for {forest.targets} targets")
    scores = _aggregated(x, forest, call.choice("aggregate_function", *_AGGREGATES), base)
    return convert(transformed(scores, call.choice("post_transform", *TRANSFORMS)), float32)


@converts("ai.onnx.ml.TreeEnsembleClassifier", refuses="PROBIT for two classes that share one score")
def tree_ensemble_classifier(call: OnnxCall, x: Node) -> Classified:
    x, base, labels = as_rows(x), floats(call, "base_values"), class_labels(call)
    fits = len(base) in (0, len(labels)) or (len(base), len(labels)) == (1, 2)
    require(fits, f"it has {len(base)} base_values for {len(labels)} classes")
    forest, transform = (
        forest_by_ids(call, x, "class", len(labels)),
        call.choice("post_transform", *TRANSFORMS),
    )
    if len(labels) == 2:
        second_wins, scores = _two_classes(x, forest, base, transform)
        # With votes for both classes, ONNX Runtime gives 0 or 1 whatever the integer labels are.
        labels = labels if _is_one_sided(forest) or isinstance(labels[0], str) else (0, 1)
        return label_of(call, second_wins, labels), convert(scores, float32)
    scores = _plus(forest_scores(x, forest, "sum"), base)
    # A class with no vote and no base value cannot win.
    eligible = scores if len(base) else _where(_scored(x, forest), scores, scalar(-math.inf, scores.dtype))
    return label_of(call, best(eligible), labels), convert(transformed(scores, transform), float32)


def _two_classes(x: Node, forest: Forest, base: Table, transform: str) -> tuple[Node, Node]:
    """Whether the second class wins, and the scores.

    Exporters give every vote to the first class, and mean by it the score of the second.
    """
    is_probability = _is_one_sided(forest) and bool((forest.vote_weights >= 0).all())
    if not forest.vote_targets.any() and len(base) < 2:
        deciding = _plus(forest_scores(x, replace(forest, targets=1), "sum"), base)
        scores = both_classes(deciding, transform, is_probability)
    else:
        totals, scored = forest_scores(x, forest, "sum"), _scored(x, forest)
        (first, second), has_second = (sliced(totals, 1, k, 1) for k in (0, 1)), sliced(scored, 1, 1, 1)
        alone = _plus(first, base[:1])
        second = _plus(first, base[1:]) if len(base) == 2 else second
        pair = concat(where(has_second, neg(second), alone) if len(base) == 2 else alone, second, axis=1)
        deciding = where(has_second, second, alone)
        scores = transformed(_where(scored, pair, scalar(0, pair.dtype)), transform)
        if len(base) < 2 and not always_scored(forest)[1]:
            scores = where(has_second, scores, both_classes(alone, transform, is_probability))
    return exceeds(deciding, 0.5 if is_probability else 0), scores


def _is_one_sided(forest: Forest) -> bool:
    return len(np.unique(forest.vote_targets)) == 1
