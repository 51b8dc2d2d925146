"""Products that ONNX Runtime's optimiser has fused with an activation, and activations that only it has."""

from collections.abc import Sequence
from typing import Any

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.operators.microsoft import plus
from tensmith.frontend.onnx.operators.products import conv, gemm, scaled
from tensmith.frontend.onnx.registry import OLDEST_OPSET, OPERATORS, extension
from tensmith.ir.graph.node import Node, require
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, tanh
from tensmith.ops.movement import same_shape
from tensmith.ops.precision import rounds_once
from tensmith.ops.transcendental import softplus

CONVOLUTION: dict[str, Any] = {"auto_pad": "NOTSET", "group": 1}
CONVOLUTION |= dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), tuple)

# The attributes of each activation that may be fused, in the order of `activation_params`.
_SETTINGS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}


def _settings(call: OnnxCall) -> tuple[str, ...]:
    name = call.get("activation")
    if name and name not in _SETTINGS:
        raise UnsupportedError(f"the activation {name!r} is not supported")
    return _SETTINGS[name] if name else ()


def _activated(call: OnnxCall, x: Node, values: Sequence[float]) -> Node:
    name, settings = call.get("activation"), _settings(call)
    if not name:
        return x
    require(len(values) >= len(settings), f"its activation {name} needs {' and '.join(settings)}")
    converter = OPERATORS[name].convert
    assert converter is not None
    # In the oldest opset, Clip's bounds are attributes too.
    result = converter(OnnxCall(OLDEST_OPSET, dict(zip(settings, values)), call.outputs), x)
    assert isinstance(result, Node)
    return result


@extension("com.microsoft.FusedConv", activation=str, activation_params=list[float], **CONVOLUTION)
@rounds_once
def fused_conv(call: OnnxCall, x: Node, w: Node, bias: Node | None = None, skip: Node | None = None) -> Node:
    y = conv(call, x, w, bias)
    return _activated(call, plus(y, skip and same_shape(skip, y.shape)), call.get("activation_params", ()))


@extension(
    "com.microsoft.FusedGemm",
    activation=str,
    activation_alpha=float,
    activation_beta=float,
    activation_gamma=float,
    alpha=1.0,
    beta=1.0,
    transA=0,
    transB=0,
)
@rounds_once
def fused_gemm(call: OnnxCall, a: Node, b: Node, c: Node | None = None) -> Node:
    names = [f"activation_{setting}" for setting in _settings(call)]
    return _activated(call, gemm(call, a, b, c), [call[name] for name in names if name in call.attributes])


@extension("Affine", alpha=1.0, beta=0.0)
@rounds_once
def affine(call: OnnxCall, x: Node) -> Node:
    return add(scaled(x, call["alpha"]), scalar(call["beta"], x.dtype))


@extension("ScaledTanh", alpha=float, beta=float)
@rounds_once
def scaled_tanh(call: OnnxCall, x: Node) -> Node:
    return scaled(tanh(scaled(x, call["beta"])), call["alpha"])


@extension("ParametricSoftplus", alpha=float, beta=float)
@rounds_once
def parametric_softplus(call: OnnxCall, x: Node) -> Node:
    return scaled(softplus(scaled(x, call["beta"])), call["alpha"])
