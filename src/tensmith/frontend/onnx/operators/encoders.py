"""Operators that map categories to others, or to columns. Strings are ids here, so all of it is compiled."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith.base.dtypes import float32, int64
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.strings import Strings
from tensmith.ir.expr.formula import Fail, Formula, Tensor, compute, when
from tensmith.ir.expr.scalar import Expr, cast, equal, less
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.evaluate import Array
from tensmith.ir.graph.node import Node, op, require
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import is_nan, where
from tensmith.ops.precision import convert
from tensmith.ops.tables import looked_up

# The type of each kind of list, and the attribute with its default.
_LISTS: dict[str, tuple[type, str]] = {
    "strings": (object, "default_string"),
    "int64s": (np.int64, "default_int64"),
    "floats": (np.float32, "default_float"),
}


def _type_name(array: Array) -> str:
    return "string" if array.dtype == object else array.dtype.name


def _encoded(call: OnnxCall, x: Node, keys: Array, values: Array, default: Any) -> Node | Strings:
    own = "string" if call.string_operands else x.dtype.name
    require(own == _type_name(keys), f"its keys are {_type_name(keys)}, but its input is {own}")
    require(len(keys) == len(values), f"it has {len(keys)} keys, but {len(values)} values")
    encode = call.strings.encoded
    result = looked_up(x, encode(keys), encode(values), encode(np.array(default, values.dtype)).item())
    return Strings(result) if values.dtype == object else result


def _either_way(call: OnnxCall, x: Node, strings: Sequence[str], numbers: Sequence[int]) -> Node | Strings:
    words, codes = np.array(strings, object), np.array(numbers, np.int64)
    if call.string_operands:
        return _encoded(call, x, words, codes, call["default_int64"])
    return _encoded(call, x, codes, words, call["default_string"])


@converts("ai.onnx.ml.CategoryMapper")
def category_mapper(call: OnnxCall, x: Node) -> Node | Strings:
    return _either_way(call, x, call.get("cats_strings", ()), call.get("cats_int64s", ()))


@converts("ai.onnx.ml.LabelEncoder")
def label_encoder(call: OnnxCall, x: Node) -> Node | Strings:
    if call.version == 1:
        classes = call.get("classes_strings", ())
        return _either_way(call, x, classes, range(len(classes)))
    keys, values = _column(call, "keys"), _column(call, "values")
    if call.version < 4 and len(keys) == len(values):  # as in ONNX Runtime: the first key counts, and no NaN
        real = keys == keys
        keys, values = keys[real][::-1], values[real][::-1]
    return _encoded(call, x, keys, values, _default(call, values))


def _column(call: OnnxCall, side: str) -> Array:
    lists = {f"{side}_{kind}": dtype for kind, (dtype, _) in _LISTS.items()}
    given = [name for name in (*lists, f"{side}_tensor") if name in call.attributes]
    given = [name for name in given if name not in lists or call[name]] or given
    require(len(given) == 1, f"it needs one list of {side}, but has {len(given)}")
    return np.array(call[given[0]], lists.get(given[0])).ravel()


def _default(call: OnnxCall, values: Array) -> Any:
    if (tensor := call.get("default_tensor")) is not None:
        fits = tensor.size == 1 and tensor.dtype == values.dtype
        require(fits, f"its default_tensor must be one {_type_name(values)}")
        return tensor.item()
    names = [name for dtype, name in _LISTS.values() if values.dtype == dtype]
    return call[names[0]] if names else -0.0 if values.dtype.kind == "f" else -1


@op
def one_hot_columns(columns: Tensor, *, count: int, strict: bool) -> Formula:
    """A row with a 1 in each of the `columns`. One that is `count` gives zeros, or if `strict` an error."""

    def element(*i: Size) -> Expr:
        column = columns[i[:-1]]
        hot = cast(equal(column, i[-1]), float32)
        failure = Fail(float32, "a value is none of its {limit} categories, and zeros is 0", column, count)
        return when(less(column, count), hot, failure) if strict else hot

    return compute(float32, (*columns.shape, count), element)


@converts("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(call: OnnxCall, x: Node) -> Node:
    listed = call.one_of("cats_strings", "cats_int64s")
    strings = isinstance(listed[0], str)
    require(
        strings == bool(call.string_operands), "its input and its categories must both be strings, or neither"
    )
    keys, count = call.strings.ids(listed) if strings else np.array(listed, np.int64), len(listed)
    columns = looked_up(convert(x, int64), keys, np.arange(count, dtype=np.int64), count)
    if x.dtype.is_float:  # the cast would make a NaN 0
        columns = where(is_nan(x), scalar(count, int64), columns)
    return one_hot_columns(columns, count=count, strict=not call["zeros"])
