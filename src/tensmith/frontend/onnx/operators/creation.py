"""Constants, and tensors made from sizes."""

import math

from tensmith.base.dtypes import float32, int64
from tensmith.base.errors import UnsupportedError
from tensmith.compiler.ops.creation import iota, scalar, size_vector
from tensmith.compiler.ops.elementwise import add, mul
from tensmith.compiler.ops.movement import expand, reshaped
from tensmith.compiler.ops.precision import rounds_once
from tensmith.frontend.onnx.call import Call
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.expr.size import Size, ceil_div, maximum
from tensmith.ir.graph.node import Node, constant, require


@converts("Constant", refuses="strings")
def constant_(call: Call) -> Node:
    require(len(call.attributes) == 1, f"it needs one value, but has {len(call.attributes)}")
    ((name, value),) = call.attributes.items()
    if "string" in name:
        raise UnsupportedError("strings are not supported")
    return constant(value, float32 if "float" in name else int64 if "int" in name else None)


@converts("ConstantOfShape", fixed=("input",))
def constant_of_shape(call: Call, shape: Node) -> Node:
    value = call.get("value")
    require(value is None or value.size == 1, "its value must have one element")
    fill = scalar(0, float32) if value is None else constant(value.reshape(()))
    return expand(fill, shape=call.sizes(shape, "shape"))


@converts("Shape")
def shape_(call: Call, x: Node) -> Node:
    return size_vector(x.shape[call.get("start") : call.get("end")])


@converts("Size")
def size(call: Call, x: Node) -> Node:
    return scalar(x.size, int64)


@converts("Range", fixed=("start", "limit", "delta"))
@rounds_once
def range_(call: Call, start: Node, limit: Node, delta: Node) -> Node:
    start, limit, delta = (reshaped(operand, ()) for operand in (start, limit, delta))
    step = call.array(delta, "delta").item()
    require(step != 0, "its delta is 0")
    count: Size
    if start.dtype.is_float:
        steps = (call.array(limit, "limit").item() - call.array(start, "start").item()) / step
        require(math.isfinite(steps), "it has no end")
        count = math.ceil(steps)
    else:
        distance = call.sizes(limit, "limit")[0] - call.sizes(start, "start")[0]
        count = ceil_div(distance if step > 0 else -distance, abs(step))
    positions = iota(count=maximum(count, 0), dtype=start.dtype)
    return add(positions if step == 1 else mul(positions, delta), start)
