"""Keeps a matmul's weight in the 16-bit floats or the quantised codes that the model stores.

    matmul(x, cast(w16, float32))        ->    linear(x, transpose(w16))
    matmul(x, (codes - zero) * scale)    ->    linear(x, packed codes, scales, zeros)

That saves memory, and a few rows run as much faster as the weight is smaller.
"""

from functools import reduce

import numpy as np

from tensmith.base.dtypes import float32, int8, int32, uint8
from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.compiler.passes.quantised_operands import split_dequantisation
from tensmith.ir.graph.evaluate import evaluate, static_shape
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, cast, mul
from tensmith.ops.linear import CODE_BITS, linear, quantized_linear
from tensmith.ops.movement import reshape, reshaped, slice_, transpose
from tensmith.ops.products import matmul
from tensmith.ops.quantization import stored_bits


def keep_low_precision_weights(graph: Graph, *, halves: bool = True) -> Graph:
    """Without `halves`, only quantised codes are kept."""
    weights = find_weights(graph)

    def rule(node: Node, original: Node) -> Node | None:
        if node.op is not matmul or original in weights or original.inputs[1] not in weights:
            return None
        x, w = node.inputs
        if w.rank != 2 or w.dtype is not float32 or w.size == 0:
            return None
        by_output, half = False, None
        while (w.op is cast and w.inputs[0].dtype.is_float) or w.op is transpose:
            by_output ^= w.op is transpose and w.attributes["order"] == (1, 0)
            w = w.inputs[0]
            if halves and half is None and w.dtype.is_half:
                half = w if by_output else transpose(w, order=(1, 0))
        return _of_codes(x, w, by_output) or (half and linear(x, half))

    return rewrite(graph, rule)


def _of_codes(x: Node, w: Node, by_output: bool) -> Node | None:
    """For the form of `DequantizeLinear`, with a scale for each output or for each block of its inputs."""
    outputs, inputs = static_shape(w.shape if by_output else w.shape[::-1])
    if w.op is reshape and w.inputs[0].rank == 3 and w.inputs[0].shape[0 if by_output else 2] == outputs:
        w = w.inputs[0]
    levels, zero, scale = split_dequantisation(w)
    if levels is None or scale is None or (bits := stored_bits(levels.inputs[0])) not in CODE_BITS:
        return None

    def by_block(node: Node) -> Node:
        """As `[outputs, blocks, place in the block]`, with ones where it broadcasts."""
        shape = (1,) * (w.rank - node.rank) + node.shape
        if by_output:
            return reshaped(node, shape if w.rank == 3 else (shape[0], 1, shape[1]))
        return transpose(reshaped(node, (1,) * (3 - w.rank) + shape), order=(2, 0, 1))

    shift = scalar(1 << bits - 1 if levels.inputs[0].dtype is int8 else 0, int32)
    zero = zero or scalar(0, int32)
    codes, zeros, scales = by_block(add(levels, shift)), by_block(add(zero, shift)), by_block(scale)
    if (zeros.shape[2], scales.shape[2]) != (1, 1) or codes.shape[2] * bits % 32:  # or it has no template
        return None
    blocks = static_shape(codes.shape[:2])
    points, steps = (np.broadcast_to(evaluate(each)[..., 0], blocks) for each in (zeros, scales))
    own = None if (points == 1 << bits - 1).all() else constant(points, float32)
    packed = _packed(reshaped(codes, (outputs, inputs)), bits)
    return quantized_linear(x, packed, constant(steps), own, bits, rounds=False)


def _packed(codes: Node, bits: int) -> Node:
    count = 8 // bits
    fields = (
        slice_(codes, axis=1, start=at, count=codes.shape[1] // count, step=count) for at in range(count)
    )
    return cast(
        reduce(add, (mul(x, scalar(1 << bits * at, int32)) for at, x in enumerate(fields))), dtype=uint8
    )
