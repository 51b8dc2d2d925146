"""Matrix products and convolution."""

from tensmith.base.errors import UnsupportedError
from tensmith.compiler.ops import contraction as ops
from tensmith.compiler.ops.creation import scalar
from tensmith.compiler.ops.elementwise import add, mul
from tensmith.compiler.ops.movement import channels_first, channels_last, reshaped, transpose
from tensmith.compiler.ops.precision import rounds_once
from tensmith.frontend.onnx.call import Call, require_fits
from tensmith.frontend.onnx.operators.windows import read_windows
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.graph.node import Node, require


@converts("MatMul")
def matmul(call: Call, a: Node, b: Node) -> Node:
    return ops.any_matmul(a, b)


@converts("Gemm", refuses="integers with an `alpha` or `beta` that their type cannot hold")
@rounds_once
def gemm(call: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    require(b.rank == 2 and (a.rank == 2 or call.version >= 29), f"it needs matrices, but has {a} and {b}")
    if call["transA"] and a.rank > 1:
        a = transpose(a, order=(*range(a.rank - 2), a.rank - 1, a.rank - 2))
    if call["transB"]:
        b = transpose(b, order=(1, 0))
    result = _scaled(matmul(call, a, b), call["alpha"])
    if c is None or call["beta"] == 0:
        return result
    require_fits(c, result.shape, "input C")
    return add(result, _scaled(c, call["beta"]))


def _scaled(x: Node, factor: float) -> Node:
    lowest, highest = x.dtype.limits
    if x.dtype.is_integer and not (factor.is_integer() and lowest <= factor <= highest):
        raise UnsupportedError(f"scaling {x.dtype} by {factor} is not supported")
    return x if factor == 1 else mul(x, scalar(factor, x.dtype))


@converts("Conv")
@rounds_once
def conv(call: Call, x: Node, w: Node, bias: Node | None = None) -> Node:
    require(x.rank == w.rank, f"its input {x} and its weights {w} differ in rank")
    windows, _ = read_windows(call, x, call.get("kernel_shape") or w.shape[2:])
    weights = transpose(w, order=(*range(2, w.rank), 1, 0))
    result = ops.conv(channels_last(x), weights, windows=windows, groups=call["group"])
    if bias is not None:
        require(bias.rank == 1, f"its bias must be a vector, but is {bias}")
        result = add(result, reshaped(bias, result.shape[-1:]))
    return channels_first(result)
