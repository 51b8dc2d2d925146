"""Puts products on the tensor cores, which multiply 16-bit floats and sum in float32.

    matmul(cast(x16), cast(w16))    ->    matmul(x16, w16, dot=mma_float16)
    matmul(relu(y), w)              ->    matmul(cast(relu(y)), cast(w), dot=mma_bfloat16)  # if it may round

Attention's two products are left as they are, for its own template.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from tensmith.backends.cuda.kernels.depthwise import has_small_groups
from tensmith.backends.cuda.kernels.gemm.gemv import FEW_ROWS
from tensmith.backends.cuda.kernels.products import has_template
from tensmith.backends.cuda.kernels.tensor_cores import tensor_core_dot
from tensmith.base.dtypes import DType, bfloat16, float16, float32
from tensmith.compiler.fusion.claims import Claims, Pattern
from tensmith.compiler.fusion.group import is_update, is_view
from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.ir.expr.size import at_most, product
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.elementwise import cast
from tensmith.ops.linear import linear
from tensmith.ops.movement import reshape, transpose
from tensmith.ops.precision import convert
from tensmith.ops.products import matmul

_MOST_VIEWS = 16  # between a cast and its product
_WORTH_A_KERNEL = 1 << 31  # flops, from which a kernel that only rounds an operand should pay for itself
_MANY_USES = 512  # of each element


def narrow_products(graph: Graph, patterns: Sequence[Pattern]) -> Graph:
    """Undo the widening of 16-bit operands. This changes no product."""

    def halves(node: Node) -> tuple[Node, Node] | None:
        for dtype in (float16, bfloat16):
            if (x := _narrowed(node.inputs[0], dtype)) and (w := _narrowed(node.inputs[1], dtype)):
                return x, w
        return None

    products = _products(graph, patterns, lambda node: node.op is not linear and halves(node) is not None)

    def rule(node: Node, original: Node) -> Node | None:
        operands = halves(node) if original in products else None
        return operands and _on_tensor_cores(node, *operands)

    return rewrite(graph, rule)


def round_products(graph: Graph, patterns: Sequence[Pattern]) -> Graph:
    """Round operands to bfloat16: weights once, and activations as they are written, if that is free."""
    weights = find_weights(graph)

    def gains(node: Node) -> bool:
        """A few rows gain only from a smaller weight."""
        if node.op is not linear and node.inputs[1] in weights:
            return not has_small_groups(node)
        rows = node.shape[-2:-1] if node.op is matmul else node.shape[:-1]
        return not has_small_groups(node) and not at_most(product(rows), FEW_ROWS)

    products = _products(graph, patterns, gains)

    def rule(node: Node, original: Node) -> Node | None:
        if original not in products:
            return None
        x, w = node.inputs[:2]
        if _is_large(node) or _rounds_for_free(graph, original.inputs[0], products):
            x = convert(x, bfloat16)
        if node.op is not linear:  # whose weight stays as it is stored
            w = convert(w, bfloat16) if original.inputs[1] in weights else _rounded_under_transpose(w)
        return _on_tensor_cores(node, x, w, bfloat16)

    return rewrite(graph, rule)


def _products(graph: Graph, patterns: Sequence[Pattern], suits: Callable[[Node], bool]) -> set[Node]:
    weights = find_weights(graph)
    plain = (node for node in graph.nodes if node.dtype is float32 and "dot" not in node.attributes)
    found = {node for node in plain if has_template(node) and node not in weights and suits(node)}
    if all(node.op is not matmul or node.inputs[1] in weights for node in found):
        return found
    groups = Claims(graph, weights, patterns).groups
    return {node for node in found if groups[node].scores is None}


def _on_tensor_cores(node: Node, x: Node, w: Node, half: DType | None = None) -> Node:
    assert node.op is not None
    return node.op(x, w, *node.inputs[2:], **node.attributes, dot=tensor_core_dot(x.dtype, half or w.dtype))


def _narrowed(node: Node, dtype: DType, views: int = 0) -> Node | None:
    """The same numbers in `dtype`, if that is what they were widened from."""
    if node.op is cast and node.inputs[0].dtype is dtype:
        return node.inputs[0]
    if node.is_constant and node.data is not None:
        with np.errstate(over="ignore"):
            fits = np.array_equal(node.data.astype(dtype.numpy), node.data, equal_nan=True)
        return constant(node.data, dtype) if fits else None
    if node.op is None or node.op is cast or not is_view(node) or views == _MOST_VIEWS:
        return None
    source = _narrowed(node.inputs[0], dtype, views + 1)
    return source and node.op(source, **node.attributes)


def _rounded_under_transpose(node: Node) -> Node:
    """The template reads either order, so no copy need transpose."""
    if node.op is transpose:
        return transpose(convert(node.inputs[0], bfloat16), **node.attributes)
    return convert(node, bfloat16)


def _is_large(node: Node) -> bool:
    flops = node.definition.flops
    return at_most(_WORTH_A_KERNEL, flops) and at_most(2 * _MANY_USES * node.inputs[0].size, flops)


def _rounds_for_free(graph: Graph, x: Node, products: Collection[Node]) -> bool:
    """Whether some kernel writes `x` for no reader but these products."""
    outputs = graph.outputs.values()
    if x in outputs or not all(user in products and x not in user.inputs[1:] for user in graph.users[x]):
        return False
    while x.op in (reshape, transpose):
        if x.op is transpose and x.attributes["order"][-1] != x.rank - 1:
            return True
        x = x.inputs[0]
        if x in outputs or len(graph.users[x]) > 1:
            return False
    return x.is_constant or not (x.op is None or x.is_routine or is_view(x) or is_update(x))
