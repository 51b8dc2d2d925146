"""The groups that back ends have templates for."""

from collections.abc import Sequence
from dataclasses import replace

from tensmith.compiler.fusion.claims import Claims
from tensmith.compiler.fusion.group import Group, is_product
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Size, estimate
from tensmith.ir.graph.node import Node
from tensmith.ops.linear import linear
from tensmith.ops.products import matmul
from tensmith.ops.reduction import reduce

LARGEST_HEAD = 512  # attention keeps each row's query and sums in cache


def product_pattern(claims: Claims, node: Node) -> Group | None:
    """Attention, or else a product with its epilogue."""
    if node.op is not linear and not is_product(node):
        return None
    return attention_pattern(claims, node) or claims.with_epilogue(node)


def attention_pattern(claims: Claims, node: Node) -> Group | None:
    """A matmul, row reductions, and a second matmul."""
    if node.op is matmul and is_product(node) and _has_heads(claims, node, node.inputs[1].shape[-2]):
        for chain in claims.closed_chains(node, lambda user, _: _fits_row(user, node.shape)):
            if (user := claims.only_user(chain[-1])) and _ends_attention(claims, chain, user):
                return replace(claims.with_epilogue(user), scores=node, row_reduction=chain[1:])
    return None


def row_reduction_pattern(claims: Claims, node: Node) -> Group | None:
    """Reductions of the last axis and the elementwise nodes around them, as in a softmax or a norm."""
    if _reduces_rows(node):
        shape = node.inputs[0].shape
        for chain in claims.closed_chains(node, lambda user, _: _fits_row(user, shape)):
            if chain[-1].shape == shape:
                return Group(chain[-1], row_reduction=chain)
    return None


def _has_heads(claims: Claims, node: Node, head_size: Size) -> bool:
    return node.inputs[1] not in claims.weights and estimate(head_size) <= LARGEST_HEAD


def _ends_attention(claims: Claims, chain: Sequence[Node], user: Node) -> bool:
    scores, last = chain[0], chain[-1]
    return (
        user.op is matmul
        and is_product(user)
        and user.inputs[0] is last is not user.inputs[1]
        and (last.shape, last.dtype, user.shape[:-1]) == (scores.shape, scores.dtype, scores.shape[:-1])
        and any(node.op is reduce for node in chain)
        and _has_heads(claims, user, user.shape[-1])
    )


def _reduces_rows(node: Node) -> bool:
    return node.op is reduce and node.attributes["axes"] == (node.rank - 1,) and node.inputs[0].shape[-1] != 1


def _fits_row(node: Node, shape: Shape) -> bool:
    if _reduces_rows(node):
        return node.inputs[0].shape == shape
    return node.op is not None and node.op.elementwise and node.shape in (shape, (*shape[:-1], 1))
