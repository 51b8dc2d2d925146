"""Operators that write at indices."""

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall, axis_of
from tensmith.frontend.onnx.operators.windows import read_spread
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.graph.node import Node, require
from tensmith.ops import scatter as ops
from tensmith.ops.creation import scalar
from tensmith.ops.indexing import checked
from tensmith.ops.movement import expand, same_shape

_REDUCTIONS: dict[str, ops.Reduction] = {
    "none": None,
    "add": "sum",
    "mul": "prod",
    "max": "max",
    "min": "min",
    "mean": "mean",
}


def _reduction(call: OnnxCall) -> ops.Reduction:
    if call.string_operands and call.get("reduction", "none") != "none":
        raise UnsupportedError("a reduction of strings is not supported")
    return _REDUCTIONS[call.choice("reduction", *_REDUCTIONS)]


@converts("Scatter")
@converts("ScatterElements")
def scatter_elements(call: OnnxCall, x: Node, indices: Node, updates: Node) -> Node:
    return ops.scatter_elements(x, indices, updates, axis_of(call["axis"], x.rank), _reduction(call))


@converts("ScatterND", refuses="indices whose last size is symbolic")
def scatter_nd(call: OnnxCall, x: Node, indices: Node, updates: Node) -> Node:
    return ops.scatter_nd(x, indices, updates, _reduction(call))


@converts("MaxUnpool", fixed=("output_shape",))
def max_unpool(call: OnnxCall, x: Node, offsets: Node, shape: Node | None = None) -> Node:
    _, space = read_spread(call, x, call["kernel_shape"])
    zeros = expand(
        scalar(0, x.dtype), shape=call.sizes(shape, "output_shape") if shape else (*x.shape[:2], *space)
    )
    require(zeros.rank == x.rank, f"its output_shape must have {x.rank} sizes")
    places = checked(same_shape(offsets, shape=x.shape), extent=zeros.size, from_end=False)
    return ops.scatter_rows(zeros, zeros.rank, places, x, None)
