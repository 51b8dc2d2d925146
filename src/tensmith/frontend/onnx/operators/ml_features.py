"""The numeric preprocessing of classical models."""

import math

from tensmith.base.dtypes import DType, float32, float64
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.scores import as_rows, exceeds
from tensmith.ir.expr.size import minimum, product
from tensmith.ir.graph.node import Node, constant, require
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import absolute, div, equal, is_nan, mul, sqrt, sub, where
from tensmith.ops.indexing import checked, gather
from tensmith.ops.movement import concat, pad_axis, reshaped, same_shape, sliced
from tensmith.ops.precision import convert
from tensmith.ops.reduction import reduce, total


def _per_feature(call: OnnxCall, name: str, x: Node, dtype: DType) -> Node:
    """An attribute with one value, or one for each feature."""
    values = call.get(name, ())
    require(x.rank > 0, "its input cannot be a scalar")
    fits = len(values) in (1, x.shape[-1]) or (len(values) > 0 and not isinstance(x.shape[-1], int))
    require(fits, f"its {name} has {len(values)} entries, which does not fit {x}")
    return scalar(values[0], dtype) if len(values) == 1 else same_shape(constant(values, dtype), x.shape[-1:])


@converts("ai.onnx.ml.Scaler")
def scaler(call: OnnxCall, x: Node) -> Node:
    x = x if x.dtype is float64 else convert(x, float32)
    offset, scale = (_per_feature(call, name, x, x.dtype) for name in ("offset", "scale"))
    return convert(mul(sub(x, offset), scale), float32)


@converts("ai.onnx.ml.Normalizer")
def normalizer(call: OnnxCall, x: Node) -> Node:
    """MAX is the largest value, not the largest magnitude. A row whose norm is 0 stays as it is."""
    rows, kind = convert(as_rows(x), float32), call.choice("norm", "MAX", "L1", "L2")
    if kind == "MAX":
        norm = reduce(rows, combiner="fmax", axes=(1,))
    else:
        norm = total(absolute(rows), (1,)) if kind == "L1" else sqrt(total(mul(rows, rows), (1,)))
    return reshaped(div(rows, where(equal(norm, scalar(0, float32)), scalar(1, float32), norm)), x.shape)


@converts("ai.onnx.ml.Binarizer")
def binarizer(call: OnnxCall, x: Node) -> Node:
    return convert(exceeds(x if x.dtype is float32 else convert(x, float64), call["threshold"]), x.dtype)


@converts("ai.onnx.ml.Imputer")
def imputer(call: OnnxCall, x: Node) -> Node:
    kind = "float" if x.dtype.is_float else "int64"
    replaced = call[f"replaced_value_{kind}"]
    missing = is_nan(x) if math.isnan(replaced) else equal(x, scalar(replaced, x.dtype))
    return where(missing, _per_feature(call, f"imputed_value_{kind}s", x, x.dtype), x)


@converts("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(call: OnnxCall, *inputs: Node) -> Node:
    """Each input is cut, or padded with zeros, to its stated number of features."""
    widths, parts = call.get("inputdimensions", ()), []
    fits = len(widths) == len(inputs) and min(widths) >= 0
    require(fits, f"its inputdimensions, {list(widths)}, does not fit {len(inputs)} inputs")
    for x, width in zip(inputs, widths):
        rows = as_rows(reshaped(x, (x.shape[0], product(x.shape[1:]))) if x.rank > 2 else x)
        kept = minimum(rows.shape[1], width)
        parts.append(
            pad_axis(convert(sliced(rows, 1, 0, kept), float32), scalar(0, float32), 1, 0, width - kept)
        )
    return concat(*parts, axis=1)


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(call: OnnxCall, x: Node, indices: Node) -> Node:
    require(x.rank > 0, "its input cannot be a scalar")
    x = as_rows(x) if x.rank == 1 else x
    places = checked(reshaped(indices, (indices.size,)), extent=x.shape[-1], from_end=False)
    return gather(x, places, axis=x.rank - 1)
