"""Random tensors."""

import struct

from tensmith.base.dtypes import DType, boolean, float64, int64
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.tensors import dtype_of
from tensmith.ir.expr.index import Shape
from tensmith.ir.graph.known import known_elements
from tensmith.ir.graph.node import Node, require
from tensmith.ops import random as ops
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import div, less, less_equal, mul, sub, where
from tensmith.ops.movement import expand, reshaped, sliced
from tensmith.ops.normalization import softmax
from tensmith.ops.ordering import scan
from tensmith.ops.precision import convert, widen
from tensmith.ops.reduction import total


def _key(call: OnnxCall) -> Node:
    seed = call.get("seed")
    bits = None if seed is None else int.from_bytes(struct.pack("<d", seed), "little")
    return ops.draw(seed=bits, stream=call.outputs[0])


def _dtype(call: OnnxCall, like: Node | None) -> DType:
    return like.dtype if like and not call.get("dtype") else dtype_of(call["dtype"])


def _floats(call: OnnxCall, like: Node | None) -> tuple[Shape, DType]:
    dtype = _dtype(call, like)
    require(dtype.is_float, f"it cannot give {dtype}")
    return like.shape if like else call["shape"], dtype


@converts("RandomUniform")
@converts("RandomUniformLike")
def random_uniform(call: OnnxCall, like: Node | None = None) -> Node:
    return ops.uniform(_key(call), *_floats(call, like), call["low"], call["high"])


@converts("RandomNormal")
@converts("RandomNormalLike")
def random_normal(call: OnnxCall, like: Node | None = None) -> Node:
    return ops.normal(_key(call), *_floats(call, like), call["mean"], call["scale"])


@converts("Bernoulli")
def bernoulli(call: OnnxCall, chances: Node) -> Node:
    chosen = less(ops.uniform(_key(call), chances.shape, float64), convert(chances, float64))
    return convert(chosen, _dtype(call, chances))


@converts("Multinomial")
def multinomial(call: OnnxCall, logits: Node) -> Node:
    require(logits.rank == 2, f"it needs a matrix, but has {logits}")
    (batch, classes), count = logits.shape, call["sample_size"]
    bounds = reshaped(scan(softmax(convert(logits, float64), 1), combiner="sum"), (batch, 1, classes))
    points = mul(ops.uniform(_key(call), (batch, count, 1), float64), sliced(bounds, 2, classes - 1, 1))
    passed = total(convert(less_equal(bounds, points), int64), (2,))
    return convert(reshaped(passed, (batch, count)), _dtype(call, None))


@converts("Dropout")
def dropout(call: OnnxCall, x: Node, ratio: Node | None = None, training: Node | None = None) -> list[Node]:
    if training is None or known_elements(training) == (0,):
        return [x, expand(scalar(1, boolean if call.version >= 10 else x.dtype), shape=x.shape)]
    wide, zero = widen(x), scalar(0, float64)
    share = convert(reshaped(ratio, ()), float64) if ratio else scalar(0.5, float64)
    share = where(reshaped(training, ()), share, zero)
    kept = less_equal(share, ops.uniform(_key(call), x.shape, float64))
    scaled = div(wide, convert(sub(scalar(1, float64), share), wide.dtype))
    return [convert(where(kept, scaled, scalar(0, wide.dtype)), x.dtype), kept]
