"""Finds the range of keys that a mask lets each query see, so that attention can skip the others.

    logits = where(key <= query, s, -inf)    ->    mask_bounds(s, first=0, end=query + 1)
    logits = s + [0, 0, 0, -1e4, ..., -1e4]  ->    finite_mask_bounds(logits, first=0, end=3, limit=1250)

The bounds are ordinary nodes. A constant mask's are thus folded, and layers that share a mask share them.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from tensmith.base.dtypes import int64
from tensmith.compiler.passes.simplify import scalar_value
from tensmith.compiler.passes.softmax_form import find_softmax
from tensmith.ir.expr.size import Size, at_most
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.creation import iota, scalar, settle
from tensmith.ops.elementwise import (
    absolute,
    add,
    div,
    less,
    less_equal,
    logical_and,
    logical_not,
    maximum,
    minimum,
    mul,
    sub,
    tanh,
    where,
)
from tensmith.ops.masks import finite_mask_bounds, mask_bounds
from tensmith.ops.movement import reshape
from tensmith.ops.products import matmul
from tensmith.ops.reduction import reduce

FEWEST_KEYS = 32  # with fewer, there is too little to skip
LONGEST_PATH = 8
FARTHEST = 1 << 61
MASKING_GAP = 1000  # this far below a row's max, the exponential is exactly zero even in float64
GAP_SHARE = 8  # scores may span this fraction of that gap, which leaves room for rounding at any magnitude

Bounds = tuple[Node, Node]


def find_mask_bounds(graph: Graph, few_scores: int) -> Graph:
    forms = (find_softmax(node.inputs[0]) for node in graph.nodes if node.op is matmul)
    logits = {form.logits for form in forms if form and not at_most(form.logits.shape[-1], FEWEST_KEYS - 1)}
    return rewrite(graph, lambda node, original: _bounded(node, few_scores) if original in logits else None)


def _bounded(logits: Node, few_scores: int) -> Node:
    """`logits`, as `mask_bounds(finite_mask_bounds(...))`, or as much of that as its masks allow."""
    keys, inner = logits.shape[-1], logits
    conditions: list[Node] = []
    while inner.op is where and (peeled := _peel(inner)):
        condition, inner = peeled
        conditions += _conjuncts(condition)
    solved = {condition: _solve(condition, keys) for condition in conditions}
    bounds = [found for found in solved.values() if found]
    for condition in (condition for condition, found in solved.items() if not found):
        inner = where(condition, inner, scalar(-math.inf, logits.dtype))
        if _is_shared(condition, logits):
            bounds.append(_hull(condition, keys))
    if inner.shape != logits.shape:
        return logits
    if promise := None if at_most(logits.size, few_scores) else _finite_mask_operands(logits):
        inner = finite_mask_bounds(inner, *promise)
    if not bounds:
        return inner if promise else logits
    first, end = bounds[0]
    for low, high in bounds[1:]:
        first, end = settle(maximum(first, low)), settle(minimum(end, high))
    return mask_bounds(inner, first, end)


def _peel(choice: Node) -> tuple[Node, Node] | None:
    """The condition and the operand of a `where` that gives minus infinity unless the condition holds."""
    condition, then, otherwise = choice.inputs
    if scalar_value(otherwise) == -math.inf and then.shape == choice.shape:
        return condition, then
    if scalar_value(then) == -math.inf and otherwise.shape == choice.shape:
        return _negated(condition), otherwise
    return None


def _negated(condition: Node) -> Node:
    if condition.op is logical_not:
        return condition.inputs[0]
    if condition.op in (less, less_equal) and condition.inputs[0].dtype is int64:
        return (less_equal if condition.op is less else less)(*condition.inputs[::-1])
    return logical_not(condition)


def _conjuncts(condition: Node) -> Iterator[Node]:
    pending = [condition]
    for node in pending:
        if node.op is logical_and:
            pending += (operand for operand in node.inputs if operand not in pending)
        else:
            yield node


def _is_shared(mask: Node, logits: Node) -> bool:
    """Whether a mask varies by key and serves several rows, so that searching it costs little."""
    shape = (1,) * (logits.rank - mask.rank) + mask.shape
    return shape[-1] != 1 and any(own == 1 != extent for own, extent in zip(shape, logits.shape))


def _solve(condition: Node, keys: Size) -> Bounds | None:
    """The keys that pass a comparison of their position with something else."""
    if condition.op not in (less, less_equal) or condition.inputs[0].dtype is not int64:
        return None
    lower, upper = (_affine(side, keys, LONGEST_PATH) for side in condition.inputs)
    if lower is None or upper is None:
        return None
    slope, strict = upper[0] - lower[0], int(condition.op is less)
    if slope == 1:
        return settle(add(_difference(lower[1], upper[1]), scalar(strict, int64))), scalar(keys, int64)
    if slope == -1:
        return scalar(0, int64), settle(add(_difference(upper[1], lower[1]), scalar(1 - strict, int64)))
    return None


def _difference(a: Node, b: Node) -> Node:
    """`a - b`, up to `FARTHEST` either way. The largest integer often means "no limit", and must not wrap."""
    farthest, edge = scalar(FARTHEST, int64), (1 << 63) - FARTHEST
    least = settle(sub(settle(maximum(a, scalar(-edge, int64))), farthest))
    most = settle(add(settle(minimum(a, scalar(edge - 1, int64))), farthest))
    return settle(sub(a, settle(minimum(settle(maximum(b, least)), most))))


def _affine(node: Node, keys: Size, depth: int) -> tuple[int, Node] | None:
    """How much `node` grows from key to key, and its value at the first."""
    if node.rank == 0 or node.shape[-1] == 1:
        return 0, node
    if node.shape[-1] != keys or depth == 0:
        return None
    data = node.data if node.is_constant else None
    counts = data is not None and np.array_equal(data.ravel(), np.arange(data.size))
    if node.size == keys and (node.op is iota or counts):
        return 1, scalar(0, int64)
    if node.op is reshape and node.size == keys == node.inputs[0].size and node.inputs[0].rank == 1:
        return _affine(node.inputs[0], keys, depth - 1)
    if node.op is None or node.op not in (add, sub):
        return None
    a, b = (_affine(operand, keys, depth - 1) for operand in node.inputs)
    return a and b and (a[0] + b[0] if node.op is add else a[0] - b[0], settle(node.op(a[1], b[1])))


def _hull(condition: Node, keys: Size) -> Bounds:
    """From the first key that passes to the last."""
    places, axes = iota(count=keys, dtype=int64), (condition.rank - 1,)
    first = reduce(where(condition, places, scalar(keys, int64)), combiner="min", axes=axes)
    last = reduce(where(condition, places, scalar(-1, int64)), combiner="max", axes=axes)
    return first, add(last, scalar(1, int64))


def _finite_mask_operands(logits: Node) -> tuple[Node, Node, Node] | None:
    """The bounds and their limit, where the logits are scaled products plus a mask of large numbers."""
    path = _path(logits, LONGEST_PATH)
    if path is None or logits.shape[-2] == 1:  # for one query, bounding the products costs what it saves
        return None
    dtype = logits.dtype
    gain, zero = scalar(1, dtype), scalar(0, dtype)
    mask, certain = zero, True  # the logits, were the products all zero
    for source, node in pairwise(path):
        assert node.op is not None
        others = [operand for operand in node.inputs if operand is not source]
        if node.op in (add, where):
            certain &= node.op is where and _peel(node) is not None
            mask = node.op(*(mask if operand is source else operand for operand in node.inputs))
        elif mask is not zero:
            return None
        elif node.op is not tanh:  # which makes nothing larger
            gain = settle(node.op(gain, settle(absolute(others[0]))))
    if certain or not _is_shared(mask, logits):
        return None
    axes = (mask.rank - 1,)
    best = reduce(mask, combiner="max", axes=axes)
    masked = less(mask, sub(best, scalar(MASKING_GAP, dtype)))
    gap = sub(best, reduce(where(masked, mask, scalar(-math.inf, dtype)), combiner="max", axes=axes))
    limit = div(gap, settle(mul(gain, scalar(GAP_SHARE, dtype))))
    return *_hull(logical_not(masked), logits.shape[-1]), limit


def _path(node: Node, depth: int) -> Sequence[Node] | None:
    """The nodes from a matmul to `node`, if each scales, caps, adds to or replaces the one before."""
    if node.op is matmul:
        return [node]
    if depth == 0 or node.op not in (add, where, mul, div, tanh):
        return None
    full = [operand for operand in node.inputs if (operand.shape, operand.dtype) == (node.shape, node.dtype)]
    if len(full) != 1 or (node.op is div and full[0] is not node.inputs[0]):
        return None
    if node.op in (mul, div) and all(operand.size != 1 for operand in node.inputs):
        return None
    before = _path(full[0], depth - 1)
    return before and [*before, node]
