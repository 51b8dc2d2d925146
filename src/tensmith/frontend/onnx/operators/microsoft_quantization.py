"""What ONNX Runtime's quantiser writes beside QLinearConv: float operators between quantised tensors."""

from collections.abc import Callable
from typing import Any

from tensmith.base.dtypes import DType, float32
from tensmith.frontend.onnx.call import OnnxCall, single
from tensmith.frontend.onnx.operators.activation import leaky_relu
from tensmith.frontend.onnx.operators.microsoft import plus
from tensmith.frontend.onnx.operators.movement import concat
from tensmith.frontend.onnx.operators.products import scaled
from tensmith.frontend.onnx.operators.quantization import dequantize_linear, matmul_integer, quantize_linear
from tensmith.frontend.onnx.registry import extension
from tensmith.ir.graph.node import Node, Op, require
from tensmith.ops import elementwise, quantization
from tensmith.ops.creation import settle
from tensmith.ops.elementwise import cast, div, mul
from tensmith.ops.movement import transpose
from tensmith.ops.reduction import mean

extension("com.microsoft.QuantizeLinear", axis=1)(quantize_linear)
extension("com.microsoft.DequantizeLinear", axis=1)(dequantize_linear)


def _real(q: Node, scale: Node, zero: Node | None) -> Node:
    return quantization.dequantize(q, single(scale), zero and single(zero))


def _codes(x: Node, scale: Node, zero: Node | None, dtype: DType) -> Node:
    require(dtype.is_integer and dtype.bits <= 16, f"it cannot quantise to {dtype}")
    return quantization.saturate(div(x, single(scale)), zero and single(zero), dtype)


def _binary(name: str, apply: Op) -> None:
    @extension(f"com.microsoft.QLinear{name}")
    def convert(
        call: OnnxCall,
        a: Node,
        a_scale: Node,
        a_zero: Node | None,
        b: Node,
        b_scale: Node,
        b_zero: Node | None,
        scale: Node,
        zero: Node | None = None,
    ) -> Node:
        return _codes(apply(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a.dtype)


def _unary(name: str, apply: Callable[[OnnxCall, Node], Node], **attributes: Any) -> None:
    @extension(f"com.microsoft.QLinear{name}", **attributes)
    def convert(
        call: OnnxCall, x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None
    ) -> Node:
        return _codes(apply(call, _real(x, x_scale, x_zero)), scale, zero, x.dtype)


def _global_average(call: OnnxCall, x: Node) -> Node:
    return mean(x, tuple(range(1, x.rank - 1) if call["channels_last"] else range(2, x.rank)))


_binary("Add", elementwise.add)
_binary("Mul", elementwise.mul)
_unary("Sigmoid", lambda call, x: elementwise.sigmoid(x))
_unary("LeakyRelu", leaky_relu, alpha=0.01)
_unary("GlobalAveragePool", _global_average, channels_last=0)


@extension("com.microsoft.QLinearConcat", axis=int)
def qlinear_concat(call: OnnxCall, scale: Node, zero: Node, *triples: Node) -> Node:
    require(len(triples) % 3 == 0 and all(triples), "each part needs a scale and a zero point")
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return _codes(concat(call, *parts), scale, zero, zero.dtype)


@extension("com.microsoft.QGemm", alpha=1.0, transA=0, transB=0)
def quantized_gemm(
    call: OnnxCall,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
) -> Node:
    a, b = (transpose(x, order=(1, 0)) if call[name] else x for x, name in ((a, "transA"), (b, "transB")))
    sums = cast(plus(matmul_integer(call, a, b, a_zero, b_zero), bias), dtype=float32)
    result = mul(sums, settle(scaled(settle(mul(a_scale, b_scale)), call["alpha"])))
    return _codes(result, scale, zero, zero.dtype if zero else a.dtype) if scale else result
