"""Folds batch norms, and other constant scales and shifts of channels, into a product's weights and bias."""

import numpy as np

from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node, origin
from tensmith.ops.creation import settle
from tensmith.ops.elementwise import add, mul
from tensmith.ops.movement import reshape
from tensmith.ops.products import conv, matmul

# Within these, a weight between 2**-102 and 2**103 neither vanishes nor overflows when it is scaled.
SAFE_SCALES = (2.0**-24, 2.0**24)


def fold_scales(graph: Graph) -> Graph:
    """Turn `(x @ w + b) * s + t` into `x @ (w * s) + (b * s + t)`."""
    weights, outputs = find_weights(graph), set(graph.outputs.values())
    # For each new node that is a product of a weight with one user, perhaps biased: the product and the bias.
    affine: dict[Node, tuple[Node, Node | None]] = {}

    def rule(node: Node, original: Node) -> Node:
        parts: tuple[Node, Node | None] | None = None
        if (
            node.op in (conv, matmul)
            and node.inputs[1].dtype is node.dtype
            and node.dtype.is_float
            and original.inputs[1] in weights
        ):
            parts = node, None
        elif node.op in (add, mul) and not node.dtype.is_half:
            for y, factor in (node.inputs, node.inputs[::-1]):
                if y in affine and y.shape == node.shape and _per_channel(factor, scales=node.op is mul):
                    with origin(y.sources + node.sources):
                        product, bias = parts = _fold(*affine[y], factor, scales=node.op is mul)
                        node = product if bias is None else add(product, bias)
                    break
        if parts is not None and len(graph.users[original]) == 1 and original not in outputs:
            affine[node] = parts
        return node

    return rewrite(graph, rule)


def _per_channel(node: Node, *, scales: bool) -> bool:
    if node.data is None or not node.is_constant or any(extent != 1 for extent in node.shape[:-1]):
        return False
    sizes = np.abs(node.data[node.data != 0])
    return bool(np.all((sizes >= SAFE_SCALES[0]) & (sizes <= SAFE_SCALES[1]))) if scales else True


def _fold(product: Node, bias: Node | None, factor: Node, *, scales: bool) -> tuple[Node, Node | None]:
    factor = settle(reshape(factor, shape=(factor.size,)))
    if not scales:
        return product, factor if bias is None else settle(add(bias, factor))
    assert product.op is not None
    x, w = product.inputs
    scaled = product.op(x, mul(w, factor), **product.attributes)
    return scaled, None if bias is None else settle(mul(bias, factor))
