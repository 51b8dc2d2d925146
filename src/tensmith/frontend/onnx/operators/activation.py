"""Activation functions."""

from tensmith.frontend.onnx.call import OnnxCall, require_fits, single
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops.activation import below_zero, clip, relu, silu, tanh_gelu
from tensmith.ops.creation import scalar
from tensmith.ops.precision import as_float, rounds_once
from tensmith.ops.transcendental import expm1, softplus


def _times(x: Node, factor: float) -> Node:
    return x if factor == 1 else ops.mul(x, scalar(factor, x.dtype))


def _plus(x: Node, term: float) -> Node:
    return ops.add(x, scalar(term, x.dtype))


def _ramp(x: Node, slope: float, offset: float) -> Node:
    return clip(_plus(_times(x, slope), offset), scalar(0, x.dtype), scalar(1, x.dtype))


@converts("Relu")
def relu_(call: OnnxCall, x: Node) -> Node:
    return relu(x)


@converts("Sigmoid")
def sigmoid(call: OnnxCall, x: Node) -> Node:
    return ops.sigmoid(x)


@converts("Clip")
def clip_(call: OnnxCall, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    if call.version < 11:
        low, high = scalar(call["min"], x.dtype), scalar(call["max"], x.dtype)
    return clip(x, low and single(low), high and single(high))


@converts("Gelu")
@rounds_once
def gelu(call: OnnxCall, x: Node) -> Node:
    return ops.gelu(x) if call.choice("approximate", "none", "tanh") == "none" else tanh_gelu(x)


@converts("LeakyRelu")
@rounds_once
def leaky_relu(call: OnnxCall, x: Node) -> Node:
    return below_zero(x, _times(x, call["alpha"]))


@converts("PRelu")
def parametric_relu(call: OnnxCall, x: Node, slope: Node) -> Node:
    require_fits(slope, x.shape, "slope")
    return below_zero(x, ops.mul(x, slope))


@converts("ThresholdedRelu")
@rounds_once
def thresholded_relu(call: OnnxCall, x: Node) -> Node:
    return ops.where(ops.less(scalar(call["alpha"], x.dtype), x), x, scalar(0, x.dtype))


@converts("Elu")
@rounds_once
def elu(call: OnnxCall, x: Node) -> Node:
    return below_zero(x, _times(expm1(x), call["alpha"]))


@converts("Selu")
@rounds_once
def selu(call: OnnxCall, x: Node) -> Node:
    return _times(elu(call, x), call["gamma"])


@converts("Celu")
@rounds_once
def celu(call: OnnxCall, x: Node) -> Node:
    return below_zero(x, _times(expm1(ops.div(x, scalar(call["alpha"], x.dtype))), call["alpha"]))


@converts("HardSigmoid")
@rounds_once
def hard_sigmoid(call: OnnxCall, x: Node) -> Node:
    return _ramp(x, call["alpha"], call["beta"])


@converts("HardSwish")
@rounds_once
def hard_swish(call: OnnxCall, x: Node) -> Node:
    return ops.mul(x, _ramp(x, 1 / 6, 0.5))


@converts("Swish")
def swish(call: OnnxCall, x: Node) -> Node:
    return silu(x, call["alpha"])


@converts("SwiGLU")
@rounds_once
def swiglu(call: OnnxCall, gate: Node, x: Node) -> Node:
    return ops.mul(swish(call, gate), x)


@converts("Softplus")
def softplus_(call: OnnxCall, x: Node) -> Node:
    return softplus(x)


@converts("Softsign")
@rounds_once
def softsign(call: OnnxCall, x: Node) -> Node:
    return ops.div(x, _plus(ops.absolute(x), 1))


@converts("Mish")
@rounds_once
def mish(call: OnnxCall, x: Node) -> Node:
    return ops.mul(x, ops.tanh(softplus(x)))


@converts("Shrink")
@rounds_once
def shrink(call: OnnxCall, x: Node) -> Node:
    x, limit, bias = as_float(x), call["lambd"], call["bias"]
    upper = ops.where(ops.less(scalar(limit, x.dtype), x), _plus(x, -bias), scalar(0, x.dtype))
    return ops.where(ops.less(x, scalar(-limit, x.dtype)), _plus(x, bias), upper)
