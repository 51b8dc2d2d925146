"""Operators on float8, float4 and integers of fewer than 8 bits. Converters see only what holds those.

Data movement, branches and loops work on the bytes, and their results take the type back. The few operators
that compute with such floats decode them first.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tensmith.base.byte_types import ByteType
from tensmith.base.dtypes import uint8
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.open_ranks import OpenRank
from tensmith.frontend.onnx.operators import quantization
from tensmith.frontend.onnx.protos import TensorProto
from tensmith.frontend.onnx.registry import Converter
from tensmith.frontend.onnx.strings import Marked
from tensmith.frontend.onnx.tensors import BYTE_TYPES, Encoded
from tensmith.frontend.onnx.values import Value
from tensmith.ir.graph.evaluate import evaluate
from tensmith.ir.graph.node import Node, require
from tensmith.ops import byte_types as ops
from tensmith.ops.creation import scalar, settle
from tensmith.ops.elementwise import bitwise_and
from tensmith.ops.precision import convert
from tensmith.ops.quantization import saturate

Named: TypeAlias = Marked | Encoded | OpenRank  # what a name in a graph stands for
Results: TypeAlias = Named | Sequence[Named]

_CODES = {form: code for code, form in BYTE_TYPES.items()}


def form_in(value: object) -> ByteType | None:
    return value.dtype if isinstance(value, Encoded) else None


def held(value: Any) -> Any:
    return value.held if isinstance(value, Encoded) else value


def typed(value: Value, form: ByteType | None) -> Named:
    if form is None:
        return value
    if not isinstance(value, Node):
        raise UnsupportedError(f"sequences and optionals of {form} are not supported")
    return Encoded(value, form)


def widened(value: Any) -> Any:
    """An integer of a few bits may stand wherever one of 8 may."""
    return value.held if isinstance(value, Encoded) and value.dtype.is_integer else value


def plain(value: Any) -> Any:
    """For an operator that knows nothing of these types."""
    if isinstance(value := widened(value), Encoded):
        raise UnsupportedError(f"it does not support the element type {value.dtype}")
    return value


def from_bytes(codes: Node, form: ByteType) -> Encoded:
    """A model's input."""
    return Encoded(codes if form.is_float else ops.wrap(codes, form), form)


def to_bytes(value: Encoded) -> Node:
    """A model's output."""
    if value.dtype.is_float:
        return value.held
    return bitwise_and(convert(value.held, uint8), scalar((1 << value.dtype.width) - 1, uint8))


def _number(value: Any) -> Any:
    is_float = isinstance(value, Encoded) and value.dtype.is_float
    return settle(ops.decode(value.held, value.dtype)) if is_float else held(value)


def _as(call: OnnxCall, x: Node, form: ByteType) -> Encoded:
    if form.is_integer:
        return Encoded(ops.wrap(x, form), form)
    mode = call.choice("round_mode", *ops.ROUND_MODES)
    return Encoded(ops.encode(x, form, bool(call.get("saturate", 1)), mode), form)


def _with(call: OnnxCall, **attributes: Any) -> OnnxCall:
    return replace(call, attributes={**call.attributes, **attributes})


def _moved(usual: Any, call: OnnxCall, x: Named, *rest: Named | None) -> Results:
    return typed(usual(call, held(x), *map(held, rest)), form_in(x))


def _measured(usual: Converter, call: OnnxCall, x: Named) -> Results:
    return usual(call, held(x))


def _tested(usual: Converter, call: OnnxCall, x: Named) -> Results:
    return usual(call, _number(x))


def _constant(usual: Any, call: OnnxCall, *shape: Node) -> Results:
    value = call["value"]
    return Encoded(usual(_with(call, value=evaluate(value.held)), *shape), value.dtype) if shape else value


def _cast(usual: Converter, call: OnnxCall, x: Named, *like: Named) -> Results:
    form = form_in(like[0]) if like else BYTE_TYPES.get(call["to"])
    if form is None:
        return usual(call, _number(x), *like)
    return x if form is form_in(x) else _as(call, _number(x), form)


def _bit_cast(usual: Any, call: OnnxCall, x: Named) -> Results:
    form = BYTE_TYPES.get(call["to"])
    widths = [each.width for each in (form_in(x), form) if each and each.width < 8]
    if not widths:
        return typed(usual(_with(call, to=TensorProto.UINT8) if form else call, held(x)), form)
    require(len(widths) == 2 and widths[0] == widths[1], "its two types differ in width")
    assert isinstance(x, Encoded) and form
    return from_bytes(to_bytes(x), form)


def _dropout(usual: Any, call: OnnxCall, *operands: Named | None) -> Results:
    result, mask = usual(call, *map(_number, operands))
    form = form_in(operands[0])
    return [_as(_with(call, saturate=0), result, form) if form else result, mask]


def _quantize(usual: Any, call: OnnxCall, x: Node, scale: Named, zero: Named | None = None) -> Results:
    form = BYTE_TYPES.get(call.get("output_dtype")) if zero is None else form_in(zero)
    if form and form.is_float:
        return _as(call, quantization.float_steps(call, x, _number(scale), _number(zero)), form)
    call = _with(call, output_dtype=_CODES[form] if form else 0 if zero else call.get("output_dtype"))
    return typed(usual(call, x, _number(scale), held(zero)), form)


def _dequantize(usual: Converter, call: OnnxCall, *operands: Named | None) -> Results:
    return usual(call, *map(_number, operands))


def _qlinear_matmul(usual: Converter, call: OnnxCall, *operands: Node | Encoded) -> Results:
    steps, dtype = quantization.float_qlinear_matmul(call, *map(_number, operands)), operands[-1].dtype
    return _as(call, steps, dtype) if isinstance(dtype, ByteType) else saturate(steps, None, dtype)


_MOVEMENT = ("Flatten", "Identity", "Pad", "Reshape", "Squeeze", "TensorScatter", "Transpose", "Unsqueeze")
_RULES: dict[str, Callable[..., Results]] = {
    **dict.fromkeys(_MOVEMENT, _moved),
    **dict.fromkeys(("Shape", "Size", "OptionalHasElement"), _measured),
    **dict.fromkeys(("IsInf", "IsNaN"), _tested),
    **dict.fromkeys(("Constant", "ConstantOfShape"), _constant),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "BitCast": _bit_cast,
    "DequantizeLinear": _dequantize,
    "Dropout": _dropout,
    "OptionalGetElement": _moved,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": _quantize,
}


def apply(name: str, usual: Converter, call: OnnxCall, operands: Sequence[Named | None]) -> Results:
    """Convert a node, whatever types it meets."""
    named = (call.get("to"), call.get("output_dtype"))
    meets = any(map(form_in, (*operands, call.get("value")))) or any(code in BYTE_TYPES for code in named)
    if meets and name in _RULES:
        return _RULES[name](usual, call, *operands)
    return usual(call, *map(held if name in Crossing.SKIPPED else plain, operands))


class Crossing:
    """Carries the types past the converter of a branch or a loop: into its bodies, and on to its results."""

    SKIPPED: Mapping[str, int] = {"If": 0, "Loop": 1, "Scan": 0}  # a body's leading outputs that stay inside

    def __init__(self, operator: str, operands: Sequence[Named | None]) -> None:
        self._skipped = self.SKIPPED.get(operator)
        self._given = dict(enumerate(map(form_in, operands)))
        self._found: dict[int, ByteType | None] = {}

    def through(
        self, body: Callable[[Sequence[Named]], list[Named]], arguments: Sequence[Value]
    ) -> list[Value]:
        if self._skipped is None:
            return [*map(plain, body(arguments))]
        results = body([typed(x, self._given.get(place)) for place, x in enumerate(arguments)])
        for place, form in enumerate(map(form_in, results[self._skipped :])):
            require(self._found.setdefault(place, form) is form, f"its result {place} has two element types")
        return [*map(held, results)]

    def results(self, converted: Results) -> Results:
        if not (any(self._found.values()) and isinstance(converted, Sequence)):
            return converted
        return [typed(held(x), self._found.get(place)) for place, x in enumerate(converted)]
