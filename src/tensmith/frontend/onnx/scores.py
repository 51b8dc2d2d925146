"""What the models of `ai.onnx.ml` share: their input, their labels and the transforms of their scores.

Where the specification is silent, as it is on nearly all of the binary cases, the rules are ONNX Runtime's.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from tensmith.base.dtypes import int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.strings import Strings
from tensmith.ir.graph.node import Node, constant, require
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import absolute, add, div, exp, less, log, mul, neg, sigmoid, sqrt, sub, where
from tensmith.ops.indexing import gather
from tensmith.ops.movement import concat, reshaped
from tensmith.ops.normalization import softmax
from tensmith.ops.precision import convert
from tensmith.ops.reduction import position_of_extreme, reduce, total

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # as TreeEnsemble numbers them
Labels: TypeAlias = Sequence[int] | Sequence[str]
Classified: TypeAlias = tuple[Node | Strings, Node]  # the labels and the scores


def as_rows(x: Node) -> Node:
    """A vector is one row."""
    require(x.rank in (1, 2), f"its input must be a vector or a matrix, but is {x}")
    return reshaped(x, (1, x.size)) if x.rank == 1 else x


def class_labels(call: OnnxCall) -> Labels:
    integers = call.get("classlabels_ints") or call.get("classlabels_int64s", ())
    strings = call.get("classlabels_strings", ())
    require(not (integers and strings), "it has both integers and strings as class labels")
    require(bool(integers or strings), "it has no class labels")
    return tuple(strings or integers)


def label_of(call: OnnxCall, chosen: Node, labels: Labels) -> Node | Strings:
    """The label of each row, from a column of class numbers or of whether the second class wins."""
    numbers = reshaped(convert(chosen, int64), chosen.shape[:1])
    if isinstance(labels[0], str):
        return call.strings.gather(map(str, labels), numbers)
    return gather(constant(labels, int64), numbers, axis=0)


def best(scores: Node) -> Node:
    return position_of_extreme(scores, "max", 1)


def exceeds(x: Node, bound: float) -> Node:
    return less(scalar(bound, x.dtype), x)


def transformed(scores: Node, transform: str) -> Node:
    """Only PROBIT applies to a lone column."""
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return sigmoid(scores)
    return softmax(scores, 1) if transform == "SOFTMAX" else _softmax_of_nonzero(scores)


def both_classes(score: Node, transform: str, is_probability: bool) -> Node:
    """Two columns, from the second class's."""
    if transform == "PROBIT":
        raise UnsupportedError("PROBIT is not defined for two classes that share one score")
    if is_probability and transform != "LOGISTIC":
        return concat(sub(scalar(1, score.dtype), score), score, axis=1)
    scores = mul(score, constant([-1, 1], score.dtype))
    return sigmoid(scores) if transform == "LOGISTIC" else scores


def _softmax_of_nonzero(scores: Node) -> Node:
    peak = reduce(scores, combiner="fmax", axes=(1,))
    powers = where(exceeds(absolute(scores), 1e-7), exp(sub(scores, peak)), mul(scores, exp(neg(peak))))
    return div(powers, total(powers, (1,)))


def _probit(p: Node) -> Node:
    """By Winitzki's inverse error function, as in ONNX Runtime and ONNX's reference. It is good to 0.2%."""
    one, a = scalar(1, p.dtype), 0.147
    x = sub(add(p, p), one)
    logarithm = log(mul(sub(one, x), add(one, x)))
    v = add(scalar(2 / (math.pi * a), p.dtype), mul(logarithm, scalar(0.5, p.dtype)))
    w = mul(logarithm, scalar(-1 / a, p.dtype))
    root = sqrt(add(mul(v, v), w))
    # Where v is positive, root - v would cancel.
    size = sqrt(mul(where(exceeds(v, 0), div(w, add(root, v)), sub(root, v)), scalar(2, p.dtype)))
    return where(less(x, scalar(0, p.dtype)), neg(size), size)
