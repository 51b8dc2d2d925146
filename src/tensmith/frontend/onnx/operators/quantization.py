"""Quantised tensors, and products of them."""

import math
from collections.abc import Callable

from tensmith.base.dtypes import DType, float32, float64, uint8
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall, axis_of, require_fits, single
from tensmith.frontend.onnx.operators.products import matmul
from tensmith.frontend.onnx.operators.windows import read_windows
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.tensors import SUB_BYTE_TYPES, dtype_of
from tensmith.ir.expr.size import ceil_div
from tensmith.ir.graph.node import Node, require
from tensmith.ops import movement, products
from tensmith.ops import quantization as ops
from tensmith.ops.block_formats import FORMATS
from tensmith.ops.creation import scalar, settle
from tensmith.ops.elementwise import add, cast, div, mul, round_, sub
from tensmith.ops.precision import convert, widen


def _by_granularity(
    call: OnnxCall, x: Node, scale: Node, zero: Node | None, apply: Callable[[Node, Node, Node | None], Node]
) -> Node:
    """`apply`, with the parameters shaped to broadcast over the tensor, an axis, or blocks of an axis."""
    block = call.get("block_size", 0)
    require(block >= 0, f"its block_size is {block}")
    if scale.size == 1:
        return apply(x, single(scale), zero and single(zero))
    axis = axis_of(call.get("axis", 1), x.rank)
    extent = x.shape[axis]
    if block == 0:
        require(scale.rank == 1, f"without a block_size, its scale cannot be {scale}")
        shape = (extent, *(1,) * (x.rank - axis - 1))
        return apply(
            x, settle(movement.reshaped(scale, shape)), zero and settle(movement.reshaped(zero, shape))
        )
    count, head, tail = ceil_div(extent, block), x.shape[:axis], x.shape[axis + 1 :]
    require(scale.rank == x.rank, f"its scale {scale} does not fit blocks of {x}")
    require_fits(scale, (*head, count, *tail), "scale")
    whole = movement.pad_axis(x, scalar(0, x.dtype), axis, 0, count * block - extent)
    shape = (*head, count, 1, *tail)
    blocks = movement.reshaped(whole, movement.replaced(shape, axis + 1, block))
    result = apply(blocks, movement.reshaped(scale, shape), zero and movement.reshaped(zero, shape))
    return movement.sliced(movement.reshaped(result, whole.shape), axis, 0, extent)


@converts("QuantizeLinear", refuses="floats of 6 bits")
def quantize_linear(call: OnnxCall, x: Node, scale: Node, zero: Node | None = None) -> Node:
    code = call.get("output_dtype")
    if code in SUB_BYTE_TYPES:
        dtype, bits = SUB_BYTE_TYPES[code]
    elif zero is not None:
        dtype, bits = zero.dtype, zero.dtype.bits
    else:
        dtype = dtype_of(code) if code else uint8
        bits = dtype.bits
    require(dtype.is_integer and bits <= 16, f"it cannot quantise to {dtype}")
    precision = _precision(call, scale)

    def quantize(x: Node, scale: Node, zero: Node | None) -> Node:
        return ops.saturate(div(convert(x, precision), convert(scale, precision)), zero, dtype, bits)

    return _by_granularity(call, x, scale, zero, quantize)


def _precision(call: OnnxCall, scale: Node) -> DType:
    precision = dtype_of(call["precision"]) if call.get("precision") else scale.dtype
    return precision if precision.is_float else float64


def float_steps(call: OnnxCall, x: Node, scale: Node, zero: Node | None) -> Node:
    """What `QuantizeLinear` rounds to a float."""
    precision = _precision(call, scale)

    def steps(x: Node, scale: Node, zero: Node | None) -> Node:
        quotient = widen(div(convert(x, precision), convert(scale, precision)))
        return quotient if zero is None else add(quotient, convert(zero, quotient.dtype))

    return _by_granularity(call, x, scale, zero, steps)


def _dequantized(q: Node, scale: Node, zero: Node | None) -> Node:
    if not q.dtype.is_float:
        return ops.dequantize(q, scale, zero)
    return mul(q if zero is None else sub(q, zero), convert(scale, float32))


@converts("DequantizeLinear", refuses="floats of 6 bits")
def dequantize_linear(call: OnnxCall, x: Node, scale: Node, zero: Node | None = None) -> Node:
    dtype = dtype_of(call["output_dtype"]) if call.get("output_dtype") else scale.dtype
    return convert(_by_granularity(call, x, scale, zero, _dequantized), dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(call: OnnxCall, x: Node) -> tuple[Node, Node, Node]:
    return ops.quantize_dynamically(x)


@converts("DequantizePacked", refuses=f"formats other than {', '.join(FORMATS)}")
def dequantize_packed(call: OnnxCall, x: Node) -> Node:
    form, shape = FORMATS.get(call["format"].removeprefix("gguf:")), call["shape"]
    if form is None:
        raise UnsupportedError(f"the format {call['format']!r} is not supported")
    require(
        len(shape) > 0 and shape[-1] % form.elements == 0,
        f"{list(shape)} is not in blocks of {form.elements}",
    )
    blocks = movement.reshaped(x, (math.prod(shape) // form.elements, form.size))
    return convert(movement.reshaped(form.decode(blocks), shape), dtype_of(call["output_dtype"]))


def _per_row(parameter: Node) -> Node:
    """A vector has an element for each row of the left operand. It already suits the right's columns."""
    if parameter.size == 1:
        return single(parameter)
    return movement.along(parameter, 0, 2) if parameter.rank == 1 else parameter


def _per_column(parameter: Node) -> Node:
    return single(parameter) if parameter.size == 1 else parameter


def _centred(q: Node, zero: Node | None) -> Node:
    if zero is not None:
        require_fits(zero, q.shape, "zero point")
    return ops.centred(q, zero)


@converts("MatMulInteger")
def matmul_integer(
    call: OnnxCall, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    return matmul(call, _centred(a, a_zero and _per_row(a_zero)), _centred(b, b_zero and _per_column(b_zero)))


def _requantized(sums: Node, left: Node, right: Node, scale: Node, zero: Node) -> Node:
    left, right, scale = (convert(each, float32) for each in (left, right, scale))
    factor = settle(div(settle(mul(left, right)), scale))
    require_fits(factor, sums.shape, "scale")
    return ops.saturate(mul(cast(sums, dtype=float32), factor), zero, zero.dtype)


@converts("QLinearMatMul")
def qlinear_matmul(
    call: OnnxCall,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    sums = matmul_integer(call, a, b, a_zero, b_zero)
    return _requantized(sums, _per_row(a_scale), _per_column(b_scale), _per_row(scale), _per_row(zero))


def float_qlinear_matmul(call: OnnxCall, *operands: Node) -> Node:
    """What `QLinearMatMul` rounds, zero point included, where some of its tensors are floats."""
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = (convert(x, float32) for x in operands)
    left = _dequantized(a, _per_row(a_scale), _per_row(a_zero))
    right = _dequantized(b, _per_column(b_scale), _per_column(b_zero))
    steps = div(matmul(call, left, right), _per_row(scale))
    return add(steps if operands[-1].dtype.is_float else round_(steps), _per_row(zero))


def _convolved(call: OnnxCall, x: Node, w: Node, x_zero: Node | None, w_zero: Node | None) -> Node:
    """The integer sums, channels-last. Padding follows centring, so it stands for real zeros."""
    require(x.rank == w.rank, f"its input {x} and its weights {w} differ in rank")
    windows, _ = read_windows(call, x, call.get("kernel_shape") or w.shape[2:])
    image = _centred(movement.channels_last(x), x_zero and single(x_zero))
    weights = _centred(movement.transpose(w, order=(*range(2, w.rank), 1, 0)), w_zero and _per_column(w_zero))
    return products.conv(image, weights, windows=windows, groups=call["group"])


@converts("ConvInteger")
def conv_integer(
    call: OnnxCall, x: Node, w: Node, x_zero: Node | None = None, w_zero: Node | None = None
) -> Node:
    return movement.channels_first(_convolved(call, x, w, x_zero, w_zero))


@converts("QLinearConv")
def qlinear_conv(
    call: OnnxCall,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
) -> Node:
    sums = _convolved(call, x, w, x_zero, w_zero)
    if bias is not None:
        sums = add(sums, movement.reshaped(bias, sums.shape[-1:]))
    return movement.channels_first(
        _requantized(sums, single(x_scale), _per_column(w_scale), single(scale), single(zero))
    )
