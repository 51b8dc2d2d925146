"""Constants, and tensors made from sizes."""

import numpy as np

from tensmith.base.dtypes import float32, int64
from tensmith.frontend.onnx.call import OnnxCall, axis_of
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.strings import Strings
from tensmith.frontend.onnx.tensors import dtype_of
from tensmith.ir.expr.size import ceil_div, maximum
from tensmith.ir.graph.node import Node, constant, require
from tensmith.ops.creation import iota, scalar, settle, size_vector
from tensmith.ops.data_sizes import arange
from tensmith.ops.elementwise import add, equal, logical_or, mul, sub, where
from tensmith.ops.movement import along, expand, reshaped, sliced
from tensmith.ops.precision import convert, rounds_once


@converts("Constant")
def constant_(call: OnnxCall) -> Node | Strings:
    require(len(call.attributes) == 1, f"it needs one value, but has {len(call.attributes)}")
    ((name, value),) = call.attributes.items()
    if "string" in name or name.endswith("value"):
        return call.strings.constant(np.array(value, object) if "string" in name else value)
    return constant(value, float32 if "float" in name else int64)


@converts("ConstantOfShape", fixed=("input",))
def constant_of_shape(call: OnnxCall, shape: Node) -> Node:
    value = call.get("value")
    require(value is None or value.size == 1, "its value must have one element")
    fill = scalar(0, float32) if value is None else constant(value.reshape(()))
    return expand(fill, shape=call.sizes(shape, "shape"))


@converts("Shape")
def shape_(call: OnnxCall, x: Node) -> Node:
    return size_vector(x.shape[call.get("start") : call.get("end")])


@converts("Size")
def size(call: OnnxCall, x: Node) -> Node:
    return scalar(x.size, int64)


@converts("Range", fixed=("start", "limit", "delta"))
@rounds_once
def range_(call: OnnxCall, start: Node, limit: Node, delta: Node) -> Node:
    start, limit, delta = (reshaped(operand, ()) for operand in (start, limit, delta))
    known = [None if x.dtype.is_float else call.known(x, "bounds")[0] for x in (start, limit, delta)]
    first, last, step = known
    if first is None or last is None or not isinstance(step, int):
        return arange(*map(settle, (start, limit, delta)))
    require(step != 0, "its delta is 0")
    count = ceil_div(last - first if step > 0 else first - last, abs(step))
    positions = iota(count=maximum(count, 0), dtype=start.dtype)
    return add(positions if step == 1 else mul(positions, delta), start)


@converts("EyeLike")
def eye_like(call: OnnxCall, x: Node) -> Node:
    require(x.rank == 2, f"it needs a matrix, but has {x}")
    rows, columns = (iota(count=count, dtype=int64) for count in x.shape)
    found = equal(sub(columns, along(rows, 0, 2)), scalar(call["k"], int64))
    return convert(found, dtype_of(call["dtype"]) if call.get("dtype") else x.dtype)


@converts("OneHot", fixed=("depth",))
def one_hot(call: OnnxCall, indices: Node, depth: Node, values: Node) -> Node:
    rank, (count,) = indices.rank + 1, call.sizes(convert(reshaped(depth, ()), int64), "depth")
    axis = axis_of(call["axis"], rank)
    places = reshaped(convert(indices, int64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    classes = along(iota(count=count, dtype=int64), axis, rank)
    hot = equal(places, classes)
    if call.version >= 11:
        hot = logical_or(hot, equal(places, sub(classes, scalar(count, int64))))
    off, on = (settle(sliced(reshaped(values, (2,)), 0, j, 1)) for j in range(2))
    return where(hot, on, off)
