"""Sequences and optionals."""

from itertools import accumulate

from tensmith.base.dtypes import boolean, float32, int64
from tensmith.frontend.onnx.call import OnnxCall, axis_of
from tensmith.frontend.onnx.protos import TensorProto
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.strings import Strings
from tensmith.frontend.onnx.tensors import dtype_of
from tensmith.frontend.onnx.values import Maybe, Value, contents, declared_form, holds_strings, only_tensors
from tensmith.ir.expr.size import Size, ceil_div, maximum, minimum
from tensmith.ir.graph.node import Node, require
from tensmith.ops import sequences as ops
from tensmith.ops.blocks import insist
from tensmith.ops.creation import scalar
from tensmith.ops.movement import moved, replaced, reshaped, row, same_shape, sliced
from tensmith.ops.ordering import cumulative
from tensmith.ops.reduction import total
from tensmith.ops.sequences import Items, Listed

_UNKNOWN_RANK = "tensors that differ in rank, or that come from an input with no declared rank"


def _position(call: OnnxCall, position: Node | None, length: Size, limit: Size) -> Size:
    """The last that there is, unless it is given."""
    (found,) = (limit - 1,) if position is None else call.offsets(reshaped(position, ()), "position")
    if position is None:
        insist(1, limit, "the sequence is empty")
        return found
    return ops.checked_position(found, length, limit)


@converts("SequenceEmpty")
def sequence_empty(call: OnnxCall) -> Items | Strings:
    if call.get("dtype") == TensorProto.STRING:
        return Strings(Listed(int64))
    return Listed(dtype_of(call["dtype"]) if call.get("dtype") else float32)


@converts("SequenceConstruct")
def sequence_construct(call: OnnxCall, *items: Node) -> Items:
    return Listed(items[0].dtype, items)


@converts("SequenceLength")
def sequence_length(call: OnnxCall, items: Items) -> Node:
    return scalar(items.length, int64)


@converts("SequenceAt", refuses=_UNKNOWN_RANK)
def sequence_at(call: OnnxCall, items: Items, position: Node) -> Node:
    return ops.item(items, _position(call, position, items.length, items.length))


@converts("SequenceInsert")
def sequence_insert(call: OnnxCall, items: Items, x: Node, position: Node | None = None) -> Items:
    return ops.inserted(items, x, _position(call, position, items.length, items.length + 1))


@converts("SequenceErase")
def sequence_erase(call: OnnxCall, items: Items, position: Node | None = None) -> Items:
    return ops.erased(items, _position(call, position, items.length, items.length))


@converts("ConcatFromSequence", refuses=_UNKNOWN_RANK)
def concat_from_sequence(call: OnnxCall, items: Items) -> Node:
    stacks = call.flag("new_axis")
    return ops.joined(items, axis_of(call["axis"], ops.rank_of(items) + stacks), stacks)


@converts("SplitToSequence", fixed=("split",))
def split_to_sequence(call: OnnxCall, x: Node, split: Node | None = None) -> Items:
    axis = axis_of(call["axis"], x.rank)
    extent = x.shape[axis]
    if split is None and not call.flag("keepdims"):
        return ops.mapped(extent, lambda at: [row(moved(x, axis, 0), at)])[0]
    if split is None or split.rank == 0:
        (each,) = (1,) if split is None else call.sizes(split, "split")
        insist(1, each, "its split must be positive")

        def chunk(at: Size) -> list[Node]:
            return [sliced(x, axis, at * each, 1 if each == 1 else minimum(each, extent - at * each))]

        return ops.mapped(ceil_div(extent, maximum(each, 1)), chunk)[0]
    require(split.rank == 1, f"its split must be a vector, but is {split}")
    if isinstance(split.size, int):
        counts = call.sizes(split, "split")
        x = same_shape(x, replaced(x.shape, axis, sum(counts)))
        starts: list[Size] = list(accumulate(counts, initial=0))
        return Listed(x.dtype, tuple(sliced(x, axis, start, count) for start, count in zip(starts, counts)))
    whole = same_shape(x, replaced(x.shape, axis, call.sizes(total(split, (0,)), "split")[0]))
    offsets = cumulative(split, 0, "sum", True, False)

    def part(at: Size) -> list[Node]:
        return [sliced(whole, axis, *(call.sizes(row(each, at), "split")[0] for each in (offsets, split)))]

    return ops.mapped(split.size, part)[0]


@converts("SequenceMap", refuses=_UNKNOWN_RANK)
def sequence_map(call: OnnxCall, first: Items, *others: Items | Node) -> list[Items]:
    for length in (each.length for each in others if not isinstance(each, Node)):
        difference = maximum(length - first.length, first.length - length)
        insist(difference, 0, "its sequences have the lengths {} and {}", first.length, length)
    operands = [
        x if isinstance(x, Node) or ops.is_unrolled(first.length) else ops.packed(x) for x in (first, *others)
    ]

    def results(at: Size) -> list[Node]:
        arguments = (x if isinstance(x, Node) else ops.item(x, at) for x in operands)
        return only_tensors(call["body"](*arguments), "its body's outputs")

    return ops.mapped(first.length, results)


@converts("Optional")
def optional(call: OnnxCall, value: Items | Node | None = None) -> Maybe | Strings:
    if isinstance(value, Node):
        return Maybe(scalar(1, boolean), Listed(value.dtype, (value,)), False)
    if value is not None:
        return Maybe(scalar(1, boolean), value, True)
    require(call.get("type") is not None, "it needs an input or a type")
    form = declared_form(call["type"])
    empty = Maybe(scalar(0, boolean), Listed(form.dtype), form.is_sequence)
    return Strings(empty) if holds_strings(call["type"]) else empty


@converts("OptionalHasElement")
def optional_has_element(call: OnnxCall, value: Value | None = None) -> Node:
    return value.present if isinstance(value, Maybe) else scalar(value is not None, boolean)


@converts("OptionalGetElement", refuses="an input with no declared rank")
def optional_get_element(call: OnnxCall, value: Value) -> Value:
    return contents(value) if isinstance(value, Maybe) else value
