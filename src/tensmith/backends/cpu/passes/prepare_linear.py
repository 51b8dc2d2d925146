"""Chooses the arithmetic of each product with a stored weight."""

from tensmith.backends.cpu.isa import isa_of
from tensmith.base.dtypes import bfloat16, float32
from tensmith.base.target import Target
from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.ir.expr.dots import BFLOAT16_PAIRS, BYTE_PAIRS, INT16_PAIRS, MIXED_BYTES, SIGNED_BYTES, Dot
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.experts import expert_linear
from tensmith.ops.linear import Coding, decode_blocks, fills_words, linear
from tensmith.ops.movement import transpose
from tensmith.ops.precision import convert
from tensmith.ops.products import any_matmul
from tensmith.ops.rounded_blocks import Rounding, round_blocks, words_before_overflow


def prepare_linear(graph: Graph, target: Target) -> Graph:
    """Give a `linear` the best dot product that it allows, or make it a matmul if its template cannot."""
    weights = find_weights(graph)

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not linear and node.op is not expert_linear:
            return None
        (x, weight, *blocks), coding = node.inputs, node.attributes.get("coding")
        dot = integer_dot(coding, target) if coding and coding.rounds else None
        has_kernel = fills_words(node) and (dot or not coding or coding.is_plain)
        if node.op is linear and (
            original in weights or not weights.issuperset(original.inputs[1:]) or not has_kernel
        ):
            matrix = decode_blocks(weight, *blocks, coding=coding) if coding else convert(weight, float32)
            return any_matmul(x, transpose(matrix, order=(1, 0)))
        if coding and dot:
            rounded = round_blocks(x, rounding=Rounding.suiting(coding, dot))
            return node.op(*node.inputs, rounded, **{**node.attributes, "dot": dot})
        if weight.dtype is bfloat16 and isa_of(target).rounds_to_bfloat16:
            return node.op(
                convert(x, bfloat16), *node.inputs[1:], **{**node.attributes, "dot": BFLOAT16_PAIRS}
            )
        return None

    return rewrite(graph, rule)


def integer_dot(coding: Coding, target: Target) -> Dot | None:
    if not isa_of(target).has_vectors_of(float32):  # every block ends in float arithmetic
        return None
    dots = (MIXED_BYTES, SIGNED_BYTES, *([BYTE_PAIRS] if words_before_overflow(coding) else []), INT16_PAIRS)
    spelled_out = None if coding.is_plain else INT16_PAIRS  # the float microkernel decodes only plain codes
    return next((dot for dot in dots if isa_of(target).dot_instruction(dot)), spelled_out)
