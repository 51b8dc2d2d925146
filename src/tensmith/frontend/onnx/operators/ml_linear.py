"""Linear models and support vector machines."""

from itertools import combinations

import numpy as np

from tensmith.base.dtypes import float32
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts, extension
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
from tensmith.ir.graph.evaluate import Array
from tensmith.ir.graph.node import Node, constant, require
from tensmith.ops.activation import clip
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, exp, logical_or, mul, power, sigmoid, sqrt, tanh, where
from tensmith.ops.kernel_methods import couple_pairs, squared_distances
from tensmith.ops.movement import transpose
from tensmith.ops.precision import convert
from tensmith.ops.products import matmul
from tensmith.ops.reduction import reduce

_LEAST_PROBABILITY = 1e-7


def _rows(x: Node) -> Node:
    return convert(as_rows(x), float32)


def _matrix(call: OnnxCall, name: str, rows: int) -> Array:
    values = np.array(call.get(name, ()), np.float32)
    fits = rows > 0 and values.size > 0 and values.size % rows == 0
    require(fits, f"its {values.size} {name} do not make {rows} rows")
    return values.reshape(rows, -1)


def _vector(call: OnnxCall, name: str, count: int) -> Node:
    values = call.get(name, ())
    require(len(values) == count, f"its {name} has {len(values)} entries, but needs {count}")
    return constant(values, float32)


def _linear(call: OnnxCall, x: Node, count: int) -> Node:
    return matmul(_rows(x), constant(_matrix(call, "coefficients", count).T.copy()))


def _with_intercepts(call: OnnxCall, x: Node, count: int) -> Node:
    scores = _linear(call, x, count)
    return add(scores, _vector(call, "intercepts", count)) if call.get("intercepts") else scores


def _first_rho(call: OnnxCall) -> Node:
    require(bool(call.get("rho")), "its attribute 'rho' is missing")
    return scalar(call["rho"][0], float32)


@converts("ai.onnx.ml.LinearRegressor")
def linear_regressor(call: OnnxCall, x: Node) -> Node:
    return transformed(_with_intercepts(call, x, call["targets"]), call.choice("post_transform", *TRANSFORMS))


@converts("ai.onnx.ml.LinearClassifier", refuses="PROBIT for two classes that share one score")
def linear_classifier(call: OnnxCall, x: Node) -> Classified:
    labels, transform = class_labels(call), call.choice("post_transform", *TRANSFORMS)
    count = len(call.get("intercepts") or labels)
    scores = _with_intercepts(call, x, count)
    if count > 1:
        require(len(labels) == count, f"it has {len(labels)} class labels for {count} intercepts")
        return label_of(call, best(scores), labels), transformed(scores, transform)
    require(len(labels) == 2, f"it has one intercept, and so needs 2 class labels, not {len(labels)}")
    return label_of(call, exceeds(scores, 0), labels), both_classes(scores, transform, is_probability=True)


def _kernel_values(call: OnnxCall, x: Node, count: int) -> Node:
    """`[rows, support vectors]`."""
    x, vectors = _rows(x), constant(_matrix(call, "support_vectors", count).T.copy())
    kind, parameters = (
        call.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"),
        call.get("kernel_params"),
    )
    require(not parameters or len(parameters) == 3, "its kernel_params must be gamma, coef0 and degree")
    gamma, offset, degree = parameters or (0, 0, 0)
    if kind == "RBF":
        return exp(mul(squared_distances(x, vectors), scalar(-gamma, float32)))
    products = matmul(x, vectors)
    if kind == "LINEAR":
        return products
    base = add(mul(products, scalar(gamma, float32)), scalar(offset, float32))
    if kind == "SIGMOID":
        return tanh(base)
    if degree in (2, 3):
        return mul(base, base if degree == 2 else mul(base, base))
    return power(base, scalar(degree, float32))


@converts("ai.onnx.ml.SVMRegressor")
def svm_regressor(call: OnnxCall, x: Node) -> Node:
    """ONNX Runtime applies no post_transform here."""
    features = _kernel_values(call, x, call["n_supports"]) if call["n_supports"] else x
    scores = add(_linear(call, features, 1), _first_rho(call))
    return where(exceeds(scores, 0), scalar(1, float32), scalar(-1, float32)) if call["one_class"] else scores


@converts("ai.onnx.ml.SVMClassifier", refuses="PROBIT for two classes that share one score")
def svm_classifier(call: OnnxCall, x: Node) -> Classified:
    labels, transform = class_labels(call), call.choice("post_transform", *TRANSFORMS)
    classes, counts = len(labels), call.get("vectors_per_class", ())
    if not any(counts):
        scores = add(_linear(call, x, classes), _first_rho(call))
        return label_of(call, _linear_choice(call, scores), labels), transformed(scores, transform)
    fits = len(counts) == classes > 1 and min(counts) >= 0
    require(fits, f"its vectors_per_class, {list(counts)}, does not fit {classes} classes")
    scores, votes = _one_against_one(call, x, counts)
    if call.get("prob_a") or call.get("prob_b"):
        slope, offset = (_vector(call, name, classes * (classes - 1) // 2) for name in ("prob_a", "prob_b"))
        wins = sigmoid(mul(add(mul(scores, slope), offset), scalar(-1, float32)))
        wins = clip(wins, scalar(_LEAST_PROBABILITY, float32), scalar(1 - _LEAST_PROBABILITY, float32))
        scores = transformed(couple_pairs(wins, classes=classes), transform)
    elif classes == 2:
        scores = both_classes(scores, transform, is_probability=transform != "NONE")
    else:
        scores = transformed(scores, transform)
    return label_of(call, best(votes), labels), scores


def _linear_choice(call: OnnxCall, scores: Node) -> Node:
    """Of two classes, ONNX Runtime takes the second whenever either score is high."""
    if scores.shape[1] != 2 or call.get("prob_a"):
        return best(scores)
    bound = float(np.nextafter(np.float32(0.5), np.float32(0))) if min(call["coefficients"]) >= 0 else 0
    return logical_or(exceeds(reduce(scores, combiner="max", axes=(1,)), bound), exceeds(best(scores), 0))


def _one_against_one(call: OnnxCall, x: Node, counts: tuple[int, ...]) -> tuple[Node, Node]:
    """The decision value of each pair of classes, and the number of pairs that each class wins."""
    classes, ends = len(counts), np.cumsum(counts)
    coefficients = _matrix(call, "coefficients", classes - 1)
    require(coefficients.shape[1] == ends[-1], f"its coefficients do not fit {ends[-1]} support vectors")
    rho = _vector(call, "rho", classes * (classes - 1) // 2)
    pairs = list(combinations(range(classes), 2))
    weights, swings = (
        np.zeros((ends[-1], len(pairs)), np.float32),
        np.zeros((len(pairs), classes), np.float32),
    )
    for pair, (i, j) in enumerate(pairs):
        # A vector has a coefficient against each class but its own.
        for own, against in ((i, j - 1), (j, i)):
            vectors = slice(ends[own] - counts[own], ends[own])
            weights[vectors, pair] = coefficients[against, vectors]
        swings[pair, [i, j]] = 1, -1
    scores = add(matmul(_kernel_values(call, x, sum(counts)), constant(weights)), rho)
    # If the second of every pair won, class j would have j votes.
    votes = matmul(convert(exceeds(scores, 0), float32), constant(swings))
    return scores, add(votes, constant(range(classes), float32))


@extension("com.microsoft.CDist", metric="sqeuclidean")
def pairwise_distances(call: OnnxCall, a: Node, b: Node) -> Node:
    require(
        a.dtype is b.dtype and a.dtype.is_float, f"its inputs must be floats of one type, not {a} and {b}"
    )
    require(a.rank == b.rank == 2, f"its inputs must be matrices, but are {a} and {b}")
    squares = squared_distances(a, transpose(b, order=(1, 0)))
    return squares if call.choice("metric", "sqeuclidean", "euclidean") == "sqeuclidean" else sqrt(squares)
