"""Operators that take or give maps."""

from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.strings import Maps
from tensmith.ir.graph.node import Node, require
from tensmith.ops.movement import reshaped, same_shape


@converts("ai.onnx.ml.ZipMap")
def zip_map(call: OnnxCall, x: Node) -> Maps:
    labels = call.one_of("classlabels_strings", "classlabels_int64s")
    require(x.rank in (1, 2), f"it needs one or two axes, but has {x}")
    rows = x if x.rank == 2 else reshaped(x, (1, x.size))
    width = rows.shape[1]
    require(width == len(labels) or not isinstance(width, int), f"it has {len(labels)} labels for {x}")
    return Maps(labels, same_shape(rows, (rows.shape[0], len(labels))))
