"""Operators that take or give maps."""

import numpy as np

from tensmith.base.dtypes import float32, int64
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.string_requests import to_numbers, to_strings
from tensmith.frontend.onnx.strings import Map, Maps, Strings
from tensmith.ir.graph.node import Node, constant, require
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import minimum
from tensmith.ops.indexing import checked, gather
from tensmith.ops.movement import expand, reshaped, same_shape, sliced
from tensmith.ops.precision import convert
from tensmith.ops.scatter import scatter_rows
from tensmith.ops.tables import looked_up


@converts("ai.onnx.ml.ZipMap")
def zip_map(call: OnnxCall, x: Node) -> Maps:
    labels = call.one_of("classlabels_strings", "classlabels_int64s")
    require(x.rank in (1, 2), f"it needs one or two axes, but has {x}")
    rows = x if x.rank == 2 else reshaped(x, (1, x.size))
    width = rows.shape[1]
    require(width == len(labels) or not isinstance(width, int), f"it has {len(labels)} labels for {x}")
    return Maps(labels, same_shape(rows, (rows.shape[0], len(labels))))


@converts("ai.onnx.ml.DictVectorizer")
def dict_vectorizer(call: OnnxCall, x: Map) -> Node | Strings:
    words = call.one_of("string_vocabulary", "int64_vocabulary")
    require(isinstance(words[0], str) == x.string_keys, "its vocabulary and its map's keys differ in type")
    listed = call.strings.ids(words) if x.string_keys else np.array(words, np.int64)
    keys, columns = np.unique(listed, return_inverse=True)
    places = looked_up(x.keys, keys, np.arange(len(keys), dtype=np.int64), len(keys))
    spread = _spread(x.values, places, len(keys), scalar(0, x.values.dtype))
    row = gather(spread, constant(columns[None], int64), axis=0)
    return Strings(row) if x.string_values else row


@converts("ai.onnx.ml.CastMap")
def cast_map(call: OnnxCall, x: Map) -> Node | Strings:
    target = call.choice("cast_to", "TO_FLOAT", "TO_INT64", "TO_STRING")
    if target == "TO_STRING":
        values = x.values if x.string_values else to_strings(x.values, fixed=True)
        fill = constant(call.strings.ids(["0.f"])[0])  # ONNX Runtime's
    else:
        dtype = float32 if target == "TO_FLOAT" else int64
        values, fill = (to_numbers if x.string_values else convert)(x.values, dtype), scalar(0, dtype)
    if call.choice("map_form", "DENSE", "SPARSE") == "SPARSE":
        count = call["max_map"]
        require(count > 0, "its max_map must be positive")
        places = checked(minimum(x.keys, scalar(count, int64)), extent=count + 1, from_end=False)
        values = _spread(values, places, count, fill)
    row = reshaped(values, (1, values.size))
    return Strings(row) if target == "TO_STRING" else row


def _spread(values: Node, places: Node, count: int, fill: Node) -> Node:
    """A vector with `values` at their `places`. Those at `count`, just past its end, are dropped."""
    return sliced(scatter_rows(expand(fill, shape=(count + 1,)), 1, places, values, None), 0, 0, count)
