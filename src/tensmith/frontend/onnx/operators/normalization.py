"""Softmax and the normalisations."""

from collections.abc import Callable

from tensmith.base.dtypes import int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall, axes_of, axis_of, require_fits
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.tensors import dtype_of
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node, require
from tensmith.ops import normalization as ops
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import absolute, add, div, equal, mul, power, sqrt, sub, where
from tensmith.ops.movement import along, expand, reshape, reshaped
from tensmith.ops.precision import convert, rounds_once
from tensmith.ops.reduction import mean, mean_and_variance, position_of_extreme, total
from tensmith.ops.windows import Window, pool


def _along_axis(call: OnnxCall, x: Node, apply: Callable[[Node, int], Node]) -> Node:
    """Before opset 13, the axes from `axis` on counted as one."""
    axis = axis_of(call["axis"], x.rank)
    if call.version >= 13:
        return apply(x, axis)
    return reshaped(apply(reshaped(x, (*x.shape[:axis], product(x.shape[axis:]))), axis), x.shape)


@converts("Softmax")
def softmax(call: OnnxCall, x: Node) -> Node:
    return _along_axis(call, x, ops.softmax)


@converts("LogSoftmax")
def log_softmax(call: OnnxCall, x: Node) -> Node:
    return _along_axis(call, x, ops.log_softmax)


@converts("Hardmax")
def hardmax(call: OnnxCall, x: Node) -> Node:
    def mark_maximum(x: Node, axis: int) -> Node:
        positions = along(iota(count=x.shape[axis], dtype=int64), axis, x.rank)
        return convert(equal(positions, position_of_extreme(x, "max", axis)), x.dtype)

    return x if x.size == 0 else _along_axis(call, x, mark_maximum)


@converts("LayerNormalization")
def layer_normalization(call: OnnxCall, x: Node, scale: Node, bias: Node | None = None) -> list[Node]:
    require_fits(scale, x.shape, "scale")
    if bias is not None:
        require_fits(bias, x.shape, "bias")
    result, *statistics = ops.layer_norm(x, scale, bias, axis_of(call["axis"], x.rank), call["epsilon"])
    return [result, *(convert(statistic, dtype_of(call["stash_type"])) for statistic in statistics)]


@converts("RMSNormalization")
def rms_normalization(call: OnnxCall, x: Node, scale: Node) -> Node:
    require_fits(scale, x.shape, "scale")
    return ops.rms_norm(x, scale, axis_of(call["axis"], x.rank), call["epsilon"])


def _per_channel(x: Node, *vectors: Node) -> list[Node]:
    require(x.rank >= 2, f"its input {x} has no channel axis")
    return [reshaped(vector, x.shape[1:2]) for vector in vectors]


@converts("BatchNormalization", refuses="training mode before opset 14")
def batch_normalization(call: OnnxCall, x: Node, *parameters: Node) -> list[Node]:
    if call.version < 14 and any(call.outputs[1:]):
        raise UnsupportedError("training mode is not supported before opset 14")
    image = x
    if x.rank == 1 or not call.get("spatial", 1):  # each element of a sample is a channel
        image = reshaped(x, (*x.shape[:1], product(x.shape[1:])))
    scale, bias, centre, variance = _per_channel(image, *parameters)
    running = []
    if call.get("training_mode"):
        own = _per_channel(image, *mean_and_variance(image, (0, *range(2, image.rank))))
        running = [_blended(old, new, call["momentum"]) for old, new in zip((centre, variance), own)]
        centre, variance = own
    return [
        reshaped(ops.batch_norm(image, scale, bias, centre, variance, call["epsilon"]), x.shape),
        *running,
    ]


@rounds_once
def _blended(old: Node, new: Node, share: float) -> Node:
    return add(mul(old, scalar(share, old.dtype)), mul(convert(new, old.dtype), scalar(1 - share, old.dtype)))


@converts("InstanceNormalization")
def instance_normalization(call: OnnxCall, x: Node, scale: Node, bias: Node) -> Node:
    scale, bias = _per_channel(x, scale, bias)
    image, groups = x.inputs[0] if x.op is reshape else x, x.shape[1]
    # Exporters write a group norm as this, on a reshaped image. Going back to the image keeps its layout.
    if image.rank < 3 or image.shape[0] != x.shape[0] or groups == 0 or image.shape[1] % groups != 0:
        image = x
    scale, bias = (_for_each_channel(vector, image, groups) for vector in (scale, bias))
    return reshaped(ops.group_norm(image, scale, bias, groups, call["epsilon"]), x.shape)


def _for_each_channel(vector: Node, x: Node, groups: Size) -> Node:
    if groups == x.shape[1]:
        return reshaped(vector, (groups,))
    return reshaped(expand(reshaped(vector, (groups, 1)), shape=(groups, x.shape[1] // groups)), x.shape[1:2])


@converts("GroupNormalization")
def group_normalization(call: OnnxCall, x: Node, scale: Node, bias: Node) -> Node:
    groups = call["num_groups"]
    require(groups > 0 and x.rank >= 2, f"{x} cannot have {groups} groups of channels")
    if call.version < 21:  # it had a scale and a bias for each group
        scale, bias = (_for_each_channel(vector, x, groups) for vector in (scale, bias))
    scale, bias = _per_channel(x, scale, bias)
    return ops.group_norm(x, scale, bias, groups, call["epsilon"])


@converts("MeanVarianceNormalization")
@rounds_once
def mean_variance_normalization(call: OnnxCall, x: Node) -> Node:
    axes = tuple(sorted(axes_of(call["axes"] or range(x.rank), x.rank)))
    centred = sub(x, mean(x, axes))
    deviation = sqrt(mean(mul(centred, centred), axes))
    return div(centred, add(deviation, scalar(call.get("epsilon", 1e-9), x.dtype)))


@converts("LpNormalization")
@rounds_once
def lp_normalization(call: OnnxCall, x: Node) -> Node:
    axes, zero = (axis_of(call["axis"], x.rank),), scalar(0, x.dtype)
    norm = sqrt(total(mul(x, x), axes)) if call.choice("p", 2, 1) == 2 else total(absolute(x), axes)
    return where(equal(norm, zero), zero, div(x, norm))


@converts("LRN")
@rounds_once
def local_response_normalization(call: OnnxCall, x: Node) -> Node:
    size = call["size"]
    require(size > 0 and x.rank >= 2, f"{x} cannot have a window of {size} channels")
    squares = reshaped(mul(x, x), (*x.shape[:2], product(x.shape[2:])))
    sums = pool(squares, combiner="sum", windows=(Window(size, x.shape[1], before=(size - 1) // 2),))
    scaled = mul(reshaped(sums, x.shape), scalar(call["alpha"] / size, x.dtype))
    return div(x, power(add(scaled, scalar(call["bias"], x.dtype)), scalar(call["beta"], x.dtype)))
