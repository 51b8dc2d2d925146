"""Matrix products and convolution."""

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall, require_fits
from tensmith.frontend.onnx.operators.windows import read_spread, read_windows
from tensmith.frontend.onnx.rank_guards import rank_guards
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.expr.size import maximum, product
from tensmith.ir.graph.node import Node, require
from tensmith.ops import convolution
from tensmith.ops import products as ops
from tensmith.ops.activation import silu
from tensmith.ops.creation import scalar
from tensmith.ops.determinant import determinant
from tensmith.ops.einsum import einsum
from tensmith.ops.elementwise import add, mul
from tensmith.ops.indexing import gather
from tensmith.ops.movement import (
    along,
    channels_first,
    channels_last,
    concat,
    expand,
    reshaped,
    same_shape,
    sliced,
    transpose,
)
from tensmith.ops.normalization import unrounded
from tensmith.ops.precision import convert, rounds_once, widen
from tensmith.ops.windows import Window


@converts("MatMul")
def matmul(call: OnnxCall, a: Node, b: Node) -> Node:
    if probabilities := unrounded(a):
        return convert(ops.any_matmul(probabilities, widen(b)), a.dtype)
    return ops.any_matmul(a, b)


@converts("Gemm", refuses="integers with an `alpha` or `beta` that their type cannot hold")
@rounds_once
def gemm(call: OnnxCall, a: Node, b: Node, c: Node | None = None) -> Node:
    if a.rank == 1 and call.version < 29 and rank_guards().given is not None:
        a = reshaped(a, (1, *a.shape))  # for the drop-ins: ONNX Runtime takes a squeezed batch as one row
    require(b.rank == 2 and (a.rank == 2 or call.version >= 29), f"it needs matrices, but has {a} and {b}")
    if call["transA"] and a.rank > 1:
        a = transpose(a, order=(*range(a.rank - 2), a.rank - 1, a.rank - 2))
    if call["transB"]:
        b = transpose(b, order=(1, 0))
    result = scaled(matmul(call, a, b), call["alpha"])
    if c is None or call["beta"] == 0:
        return result
    require_fits(c, result.shape, "input C")
    return add(result, scaled(c, call["beta"]))


def scaled(x: Node, factor: float) -> Node:
    lowest, highest = x.dtype.limits
    if x.dtype.is_integer and not (factor.is_integer() and lowest <= factor <= highest):
        raise UnsupportedError(f"scaling {x.dtype} by {factor} is not supported")
    return x if factor == 1 else mul(x, scalar(factor, x.dtype))


@converts("Conv")
@rounds_once
def conv(call: OnnxCall, x: Node, w: Node, bias: Node | None = None) -> Node:
    require(x.rank == w.rank, f"its input {x} and its weights {w} differ in rank")
    windows, _ = read_windows(call, x, call.get("kernel_shape") or w.shape[2:])
    weights = transpose(w, order=(*range(2, w.rank), 1, 0))
    result = ops.conv(channels_last(x), weights, windows=windows, groups=call["group"])
    return channels_first(_biased(result, bias, result.rank - 1))


def _biased(x: Node, bias: Node | None, axis: int) -> Node:
    return x if bias is None else add(x, along(same_shape(bias, shape=(x.shape[axis],)), axis, x.rank))


@converts("ConvTranspose")
@rounds_once
def conv_transpose(call: OnnxCall, x: Node, w: Node, bias: Node | None = None) -> Node:
    windows, space = read_spread(call, x, w.shape[2:])
    result = convolution.conv_transpose(channels_last(x), w, windows, space, call["group"])
    return channels_first(_biased(result, bias, result.rank - 1))


@converts("CausalConvWithState", refuses="weights with a symbolic count of channels")
def causal_conv(
    call: OnnxCall, x: Node, w: Node, bias: Node | None = None, past: Node | None = None
) -> list[Node]:
    dilation = call.get("dilation", 1)
    require(x.rank == w.rank == 3 and dilation > 0, "it needs three axes and a positive dilation")
    (batch, channels, length), taps = x.shape, w.shape[2]
    kept = (batch, channels, (taps - 1) * dilation)
    whole = concat(same_shape(past, kept) if past else expand(scalar(0, x.dtype), shape=kept), x, axis=2)
    if not isinstance(channels := w.shape[0], int):
        raise UnsupportedError(f"its count of channels must be fixed, but is {channels}")
    weights, windows = transpose(widen(w), order=(2, 1, 0)), (Window(taps, length, dilation=dilation),)
    y = ops.conv(channels_last(widen(whole)), weights, windows=windows, groups=channels)
    y = _biased(y, bias and widen(bias), 2)
    if call.choice("activation", "none", "silu", "swish") != "none":
        y = silu(y)
    return [channels_first(convert(y, x.dtype)), sliced(whole, 2, length, kept[2])]


@converts("DeformConv")
@rounds_once
def deform_conv(
    call: OnnxCall, x: Node, w: Node, offsets: Node, bias: Node | None = None, mask: Node | None = None
) -> Node:
    windows, _ = read_windows(call, x, w.shape[2:])
    result = convolution.deform_conv(x, w, offsets, mask, windows, call["group"], call["offset_group"])
    return _biased(result, bias, 1)


@converts("Col2Im", fixed=("image_shape", "block_shape"))
def columns_to_image(call: OnnxCall, x: Node, image: Node, block: Node) -> Node:
    require(x.rank == 3, f"its input must have three axes, but is {x}")
    space, taps = call.sizes(image, "image_shape"), call.sizes(block, "block_shape")
    batch, channels = x.shape[0], x.shape[1] // maximum(product(taps), 1)
    windows, _ = read_windows(call, expand(scalar(0, x.dtype), shape=(batch, channels, *space)), taps)
    steps = [window.count for window in windows]
    patches = transpose(reshaped(x, (batch, channels, product(taps), product(steps))), order=(0, 3, 2, 1))
    patches = reshaped(patches, (batch, *steps, *taps, channels))
    return channels_first(convolution.overlap_add(patches, windows=windows, space=space))


@converts("Einsum")
def einsum_(call: OnnxCall, *operands: Node) -> Node:
    return einsum(call["equation"], *operands)


@converts("GroupedMatMul")
@rounds_once
def grouped_matmul(call: OnnxCall, x: Node, w: Node, choices: Node, bias: Node | None = None) -> Node:
    result = ops.chosen_matmul(x, transpose(w, order=(0, 2, 1)) if call["transB"] else w, choices)
    if bias is None:
        return result
    return add(result, gather(same_shape(bias, shape=(w.shape[0], result.shape[2])), choices, axis=0))


@converts("Det")
def det(call: OnnxCall, x: Node) -> Node:
    return determinant(x)
