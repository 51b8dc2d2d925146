"""ONNX Runtime's fused activations, normalisations and products, which its optimisers write into files."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tensmith.base.dtypes import float32, int8, int32, int64, uint8
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall, axis_of
from tensmith.frontend.onnx.operators.products import matmul, scaled
from tensmith.frontend.onnx.operators.quantization import matmul_integer
from tensmith.frontend.onnx.registry import extension
from tensmith.ir.graph.node import Node, constant, require
from tensmith.ops import elementwise, normalization
from tensmith.ops.activation import silu, tanh_gelu
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import add, cast, equal, less, less_equal, logical_and, mul, where
from tensmith.ops.indexing import checked, gather
from tensmith.ops.linear import FLOATS, Coding, decode_blocks, quantized_linear
from tensmith.ops.movement import expand, moved, pad_axis, replaced, reshaped, same_shape, sliced
from tensmith.ops.precision import convert, rounds_once, widen
from tensmith.ops.quantization import quantize_dynamically, stored_bits, unpacked
from tensmith.ops.reduction import total

_INT8_ACCURACY = 4  # the `accuracy_level` at which MatMulNBits may round its input to int8

# What the 16 codes of bitsandbytes stand for: FP4, and NF4, which are quantiles of the normal distribution.
_BNB_LEVELS = (
    [sign * level / 12 for sign in (1, -1) for level in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    [
        *(-1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0),
        *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1),
    ],
)


def plus(x: Node, term: Node | None) -> Node:
    return x if term is None else add(x, convert(term, x.dtype))


@extension("com.microsoft.Gelu")
def exact_gelu(call: OnnxCall, x: Node) -> Node:
    return elementwise.gelu(x)


@extension("com.microsoft.BiasGelu")
@rounds_once
def bias_gelu(call: OnnxCall, x: Node, bias: Node) -> Node:
    return elementwise.gelu(plus(x, bias))


@extension("com.microsoft.FastGelu")
@rounds_once
def fast_gelu(call: OnnxCall, x: Node, bias: Node | None = None) -> Node:
    return tanh_gelu(plus(x, bias))


@extension("com.microsoft.QuickGelu", alpha=1.702)
def quick_gelu(call: OnnxCall, x: Node) -> Node:
    return silu(x, call["alpha"])


@extension("SimplifiedLayerNormalization", outputs=2, axis=-1, epsilon=1e-5, stash_type=1)
def simplified_layer_normalization(call: OnnxCall, x: Node, scale: Node) -> list[Node]:
    axis = axis_of(call["axis"], x.rank)
    factor = normalization.rms_factor(x, axis, call["epsilon"])
    return [normalization.rms_norm(x, scale, axis, call["epsilon"]), convert(factor, float32)]


@extension("com.microsoft.SkipLayerNormalization", outputs=4, epsilon=1e-12)
def skip_layer_normalization(
    call: OnnxCall, x: Node, skip: Node, scale: Node, shift: Node | None = None, bias: Node | None = None
) -> list[Node]:
    summed = plus(plus(widen(x), bias), skip)
    result, centre, factor = normalization.layer_norm(summed, scale, shift, x.rank - 1, call["epsilon"])
    return [
        convert(result, x.dtype),
        convert(centre, float32),
        convert(factor, float32),
        convert(summed, x.dtype),
    ]


@extension("com.microsoft.SkipSimplifiedLayerNormalization", outputs=4, epsilon=1e-12)
def skip_simplified_layer_normalization(
    call: OnnxCall, x: Node, skip: Node, scale: Node, bias: Node | None = None
) -> list[Node]:
    summed = plus(plus(widen(x), bias), skip)
    result = normalization.rms_norm(summed, scale, x.rank - 1, call["epsilon"])
    factor = convert(normalization.rms_factor(summed, x.rank - 1, call["epsilon"]), float32)
    return [result, expand(scalar(0, float32), shape=factor.shape), factor, convert(summed, x.dtype)]


@extension("com.microsoft.EmbedLayerNormalization", outputs=3, epsilon=1e-12, mask_index_type=int)
def embed_layer_normalization(
    call: OnnxCall,
    ids: Node,
    segments: Node | None,
    word_table: Node,
    position_table: Node,
    segment_table: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    positions: Node | None = None,
) -> list[Node]:
    require(ids.rank == 2, f"its ids must be a matrix, but are {ids}")
    require((segments is None) == (segment_table is None), "it needs both segments and a table, or neither")
    places = positions or iota(count=ids.shape[1], dtype=int64)
    rows = [gather(word_table, ids, axis=0), gather(position_table, places, axis=0)]
    if segments is not None and segment_table is not None:
        rows.append(gather(segment_table, segments, axis=0))
    return normalized_embeddings(call, ids, rows, scale, shift, mask)


def normalized_embeddings(
    call: OnnxCall, ids: Node, rows: Sequence[Node], scale: Node, shift: Node, mask: Node | None
) -> list[Node]:
    """The normalised sum of the tables' rows, each sequence's length, and the sum itself."""
    summed = reduce(plus, rows[1:], widen(rows[0]))
    result = normalization.layer_norm(summed, scale, shift, 2, call["epsilon"])[0]
    lengths = expand(scalar(0, int32), shape=ids.shape[:1])
    if mask is not None:
        lengths = reshaped(total(convert(equal(mask, scalar(1, mask.dtype)), int32), (1,)), ids.shape[:1])
    return [convert(result, scale.dtype), lengths, convert(summed, scale.dtype)]


@extension("com.microsoft.TransposeMatMul", alpha=1.0, transA=0, transB=0)
@extension("com.microsoft.FusedMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
@rounds_once
def fused_matmul(call: OnnxCall, a: Node, b: Node) -> Node:
    def arranged(x: Node, side: str) -> Node:
        if call.get(f"transBatch{side}") and x.rank > 2:
            x = moved(x, 0, x.rank - 2)
        return moved(x, x.rank - 2, x.rank - 1) if call[f"trans{side}"] and x.rank > 1 else x

    return scaled(matmul(call, arranged(a, "A"), arranged(b, "B")), call["alpha"])


@extension("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    call: OnnxCall,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    sums = cast(matmul_integer(call, a, b, a_zero, b_zero), dtype=float32)
    factor = mul(convert(a_scale, float32), convert(b_scale, float32))
    return convert(plus(mul(sums, factor), bias), a_scale.dtype)


@extension("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    call: OnnxCall, a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    codes, scale, zero = quantize_dynamically(a)
    return matmul_integer_to_float(call, codes, b, scale, b_scale, zero, b_zero, bias)


@extension(
    "com.microsoft.MatMulNBits",
    fixed=("weights", "zeros"),
    refuses="weights that are prepacked for a GPU",
    K=int,
    N=int,
    bits=4,
    block_size=int,
    accuracy_level=0,
    weight_prepacked=0,
)
def matmul_n_bits(
    call: OnnxCall,
    a: Node,
    weights: Node,
    scales: Node,
    zeros: Node | None = None,
    order: Node | None = None,
    bias: Node | None = None,
) -> Node:
    if call["weight_prepacked"]:
        raise UnsupportedError("prepacked weights are not supported")
    depth, width, block, bits = call["K"], call["N"], call["block_size"], call.choice("bits", 4, 2, 8)
    require(min(depth, width, block) > 0 and block % 8 == 0, "its K, N or block_size is not valid")
    count = -(-depth // block)
    if a.shape[-1:] != (depth,):
        a = same_shape(a, shape=(*a.shape[:-1], depth))
    size = count * block * bits // 8
    require(weights.dtype is uint8 and weights.size == width * size, f"its weights cannot be {weights}")
    codes = constant(call.array(weights, "weights").reshape(width, size))
    if zeros is not None and not zeros.dtype.is_float:
        zeros = _zero_points(call, zeros, bits, (width, count))
    scales, zeros = reshaped(scales, (width, count)), zeros and reshaped(zeros, (width, count))
    if order is None:
        rounds = call["accuracy_level"] == _INT8_ACCURACY
        return convert(plus(quantized_linear(widen(a), codes, scales, zeros, bits, rounds), bias), a.dtype)
    # Each column names its own block, so the kernels that take whole blocks do not apply.
    require(order.rank == 1, f"its g_idx must be a vector, but is {order}")
    blocks = checked(sliced(order, 0, 0, depth), extent=count, from_end=False)
    levels = unpacked(call.array(weights, "weights"), bits, uint8, (width, count * block))
    middle = convert(gather(zeros, blocks, axis=1), float32) if zeros else scalar(1 << bits - 1, float32)
    steps = elementwise.sub(convert(sliced(levels, 1, 0, depth), float32), middle)
    real = mul(steps, convert(gather(scales, blocks, axis=1), float32))
    return convert(plus(matmul(call, widen(a), moved(real, 1, 0)), bias), a.dtype)


@extension(
    "com.microsoft.MatMulBnb4",
    fixed=("weights",),
    refuses="`transB` of 0, which is for training",
    K=int,
    N=int,
    block_size=int,
    quant_type=int,
    transB=1,
    training_mode=0,
)
def matmul_bnb4(call: OnnxCall, a: Node, weights: Node, peaks: Node) -> Node:
    """Blocks run on from row to row, and each byte has its first code in its high half."""
    if not call["transB"]:
        raise UnsupportedError("transB of 0 is not supported")
    depth, width, block = call["K"], call["N"], call["block_size"]
    require(min(depth, width, block) > 0, "its K, N or block_size is not valid")
    size, count = depth * width, -(-depth * width // block)
    require(weights.dtype is uint8 and weights.size == -(-size // 2), f"its weights cannot be {weights}")
    packed = call.array(weights, "weights").ravel()
    codes = np.pad(np.stack([packed >> 4, packed & 15], axis=1).ravel()[:size], (0, count * block - size))
    levels = np.array(_BNB_LEVELS[call.choice("quant_type", 0, 1)], np.float32)[codes.reshape(count, block)]
    real = mul(constant(levels), convert(reshaped(peaks, (count, 1)), float32))
    rows = reshaped(sliced(reshaped(real, (count * block,)), 0, 0, size), (width, depth))
    return convert(matmul(call, widen(a), moved(rows, 1, 0)), a.dtype)


def _zero_points(call: OnnxCall, zeros: Node, bits: int, shape: tuple[int, ...]) -> Node:
    """From bytes, of which each row starts a new one."""
    *rows, count = shape
    size = -(-count * bits // 8)
    require(zeros.dtype is uint8 and zeros.size == math.prod(rows) * size, f"its zeros cannot be {zeros}")
    points = unpacked(call.array(zeros, "zeros"), bits, uint8, (*rows, size * 8 // bits))
    return sliced(points, len(rows), 0, count)


@extension(
    "com.microsoft.GatherBlockQuantized",
    fixed=("table", "zeros"),
    refuses="floats of 8 bits or fewer, and gathering along the quantised axis",
    bits=4,
    block_size=128,
    gather_axis=0,
    quantize_axis=1,
)
def gather_block_quantized(
    call: OnnxCall, table: Node, indices: Node, scales: Node, zeros: Node | None = None
) -> Node:
    """An index that is out of range gives zeros."""
    axis, blocked = (axis_of(call[name], table.rank) for name in ("gather_axis", "quantize_axis"))
    if axis == blocked:
        raise UnsupportedError("gathering along the quantised axis is not supported")
    block, bits, last = call["block_size"], call.choice("bits", 4, 2, 8), table.rank - 1
    require(block > 0 and block % 8 == 0, f"its block_size cannot be {block}")
    codes, nibbles = np.moveaxis(call.array(table, "table"), blocked, -1), stored_bits(table) == 4
    is_bytes = table.dtype is uint8 and stored_bits(table) == 8 and blocked == last
    require(bits == 4 if nibbles else is_bytes, f"its table cannot be {table}, for these bits and axes")
    length = codes.shape[-1] * (1 if nibbles else 8 // bits)
    shape = (*codes.shape[:-1], -(-length // block))
    fits = scales.dtype in FLOATS and scales.shape == replaced(table.shape, blocked, shape[-1])
    require(fits, f"its scales cannot be {scales}, for blocks of {block} in {table}")
    blocks = [moved(scales, blocked, last)]
    if nibbles:  # which come as a byte each
        shift = 8 if table.dtype is int8 else 0
        codes = np.pad(codes + shift, [(0, 0)] * last + [(0, length % 2)]).view(np.uint8)
        codes = codes[..., ::2] | codes[..., 1::2] << 4
        if zeros is not None:
            require(
                zeros.dtype is table.dtype and zeros.shape == scales.shape, f"its zeros cannot be {zeros}"
            )
            blocks.append(add(moved(zeros, blocked, last), scalar(shift, zeros.dtype)))
        elif not shift:
            blocks.append(constant(np.zeros(shape, np.uint8)))
    elif zeros is not None:
        blocks.append(_zero_points(call, zeros, bits, shape))

    extent, indices = table.shape[axis], convert(indices, int64)
    inside = logical_and(less_equal(scalar(-extent, int64), indices), less(indices, scalar(extent, int64)))
    safe, place = where(inside, indices, scalar(0, int64)), axis - (blocked < axis)
    found = [gather(each, safe, axis=place) for each in (constant(codes), *blocks)]
    end, spare = found[0].rank - 1, shape[-1] * block * bits // 8 - codes.shape[-1]
    whole = pad_axis(found[0], scalar(0, uint8), end, 0, spare)
    rows = sliced(
        decode_blocks(whole, *found[1:], coding=Coding(bits, block, len(blocks) > 1)), end, 0, length
    )
    rows = where(reshaped(inside, (*inside.shape, *(1,) * (last - place))), rows, scalar(0, float32))
    return convert(moved(rows, end, blocked if blocked < axis else blocked + indices.rank - 1), scales.dtype)
