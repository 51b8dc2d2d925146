"""Rounds the float32 operands of products with weights to integers, where that is allowed and pays.

    matmul(x, w)    ->    rounded_product(round_rows(x, s), w / s)

The factors `s` equalise the channels. `kernels/rounded/formats.py` says how the numbers are held.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.backends.cpu.isa import isa_of
from tensmith.backends.cpu.kernels.conv.direct import is_direct
from tensmith.backends.cpu.kernels.conv.winograd import gains_in_float32
from tensmith.backends.cpu.kernels.rounded.formats import RowFormat
from tensmith.backends.cpu.kernels.rounded.product import rounded_product
from tensmith.backends.cpu.kernels.rounded.rows import round_rows
from tensmith.backends.cpu.passes.equalisation import channel_energy, equalising_factors
from tensmith.base.dtypes import float32
from tensmith.base.target import Target
from tensmith.compiler.fusion.group import is_product
from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.ir.expr.dots import Dot
from tensmith.ir.expr.size import product
from tensmith.ir.graph.evaluate import evaluate, static_shape
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.elementwise import mul
from tensmith.ops.movement import reshape, reshaped
from tensmith.ops.products import conv
from tensmith.ops.windows import Window

# Costs, in multiply-adds of a vector.
ROW_COST, VECTOR_COST = 40, 12  # to round a block, and each vector of it
SEGMENT_COST = 4  # to scale a vector of sums
USEFUL_SHARE = 0.85  # of the float32 product's cost
WINOGRAD_SPEED = 0.8  # of a dot product's peak, as against Winograd's cost model

Key = tuple[Node, RowFormat]  # products with the same one share their rounded rows


def round_products(graph: Graph, target: Target) -> Graph:
    dot = isa_of(target).rounding_dot
    return graph if dot is None else round_for(graph, dot, target)


def round_for(graph: Graph, dot: Dot, target: Target) -> Graph:
    weights, keys = find_weights(graph), dict[Node, Key]()
    energies: dict[Key, NDArray[Any]] = defaultdict(lambda: np.zeros(()))
    for node in graph.nodes:
        if node not in weights and is_product(node) and node.inputs[1] in weights:
            form = _format_for(node, dot, target)
            if not form or _is_whole(weight := evaluate(node.inputs[1])):
                continue
            if (energy := channel_energy(weight, form.groups)) is not None:
                keys[node] = key = _rows_of(node), form
                energies[key] = energies[key] + energy
    rounded: dict[Key, tuple[Node, NDArray[Any]]] = {}

    def rule(node: Node, original: Node) -> Node | None:
        if (key := keys.get(original)) is None:
            return None
        x, w, form = _rows_of(node), node.inputs[1], key[1]
        if key not in rounded:
            factors = _padded_factors(equalising_factors(key[0], energies[key], weights), form)
            rounded[key] = round_rows(x, constant(factors), form=form), factors
        rows, factors = rounded[key]
        windows = node.attributes.get("windows", tuple(Window(1, extent) for extent in x.shape[1:-1]))
        shape = (*(window.size for window in windows), *w.shape[-2:])
        equalised = reshaped(_divided(w, factors, form), shape)
        return reshaped(rounded_product(rows, equalised, windows=windows, form=form), node.shape)

    return rewrite(graph, rule)


def _is_whole(weight: NDArray[Any]) -> bool:
    """Whole numbers select or count, and a comparison or an index that follows needs the exact result."""
    return all(np.array_equal(row, np.rint(row)) for row in weight.reshape(-1, weight.shape[-1]))


def _rows_of(node: Node) -> Node:
    """A matmul's rows before any reshapes, where the kernel that gives them may round them too."""
    x = node.inputs[0]
    while (
        node.op is not conv
        and x.op is reshape
        and x.inputs[0].rank > 1
        and x.inputs[0].shape[-1] == x.shape[-1]
    ):
        x = x.inputs[0]
    return x


def _divided(w: Node, factors: NDArray[Any], form: RowFormat) -> Node:
    by_group = reshaped(w, (product(w.shape[:-2]), form.channels, form.groups, w.shape[-1] // form.groups))
    divisors = np.where(factors == 0, 1, factors)[:, : form.channels]
    return mul(by_group, constant(1 / divisors.T[..., None]))


def _format_for(node: Node, dot: Dot, target: Target) -> RowFormat | None:
    """None if float32 is faster."""
    if node.dtype is not float32 or "dot" in node.attributes or is_direct(node):
        return None
    *taps, channels, filters = static_shape(node.inputs[1].shape)
    if node.op is not conv and math.prod(taps) != 1:  # a batch of matrices
        return None
    isa, groups = isa_of(target), node.attributes.get("groups", 1)
    if gains_in_float32(node, target, WINOGRAD_SPEED * dot.length / isa.dot_cost(dot)):
        return None
    lanes = isa.lanes(float32)
    form = RowFormat.suiting(dot, lanes, channels, groups)
    vectors = math.prod(taps) * -(-filters // groups // lanes)
    rounding = ROW_COST + VECTOR_COST * form.size / lanes
    cost = form.blocks * (rounding + vectors * (form.depth * isa.dot_cost(dot) + SEGMENT_COST))
    return form if cost < USEFUL_SHARE * vectors * channels else None


def _padded_factors(equalising: NDArray[Any], form: RowFormat) -> NDArray[Any]:
    """Small enough that the transform cannot overflow. Random signs keep it from gathering the row's mean."""
    signs = 1 - 2 * (np.random.PCG64(0).random_raw(form.channels) % 2).astype(int)
    factors = np.zeros((form.groups, form.blocks * form.size), np.float32)
    factors[:, : form.channels] = equalising.reshape(form.groups, -1) * signs / form.radix
    return factors
