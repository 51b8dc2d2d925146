"""ONNX Runtime's fused attention operators, as its CPU kernels define them."""

from collections.abc import Sequence
from itertools import accumulate

from tensmith.base.dtypes import int64
from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.inputs import is_donated
from tensmith.frontend.onnx.operators.microsoft import plus
from tensmith.frontend.onnx.registry import extension
from tensmith.ir.expr import size
from tensmith.ir.expr.size import Check, Size
from tensmith.ir.graph.node import Node, placed, require
from tensmith.ops import attention as ops
from tensmith.ops.blocks import current_block
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import (
    add,
    equal,
    less,
    less_equal,
    logical_and,
    logical_or,
    maximum,
    sub,
    where,
)
from tensmith.ops.indexing import gather
from tensmith.ops.movement import along, concat, pad_axis, reshaped, sliced
from tensmith.ops.overwriting import overwrite_at
from tensmith.ops.precision import convert, widen
from tensmith.ops.products import matmul


def _refuse(**features: object) -> None:
    if used := [name for name, value in features.items() if value]:
        raise UnsupportedError(f"{' and '.join(used)} {'is' if len(used) == 1 else 'are'} not supported")


def _parts(x: Node, widths: Sequence[Size]) -> list[Node]:
    x = reshaped(x, (*x.shape[:-1], sum(widths)))
    return [
        sliced(x, x.rank - 1, start, width) for start, width in zip(accumulate(widths, initial=0), widths)
    ]


def _visible(mask: Node, batch: Size, queries: Size, keys: Size) -> Node:
    """A mask is nonzero for each key, or for each query and key; or has each end, then any starts."""
    mask = convert(mask, int64)
    if mask.rank > 1:
        _refuse(a_mask_with_four_axes=mask.rank > 3)
        return less(scalar(0, int64), reshaped(mask, (batch, 1, 1 if mask.rank == 2 else queries, keys)))
    places = iota(count=keys, dtype=int64)
    if mask.size != 2 * batch:
        return less(places, reshaped(mask, (batch, 1, 1, 1)))
    ends, starts = (along(part, 0, 4) for part in _parts(mask, (batch, batch)))
    return logical_and(less_equal(starts, places), less(places, ends))


def _attend(
    call: OnnxCall, q: Node, k: Node, v: Node, past: Size, mask: Node | None, bias: Node | None
) -> Node:
    """A hidden key's score is lowered by `mask_filter_value`, so a row with no others is still a softmax."""
    queries, keys, dtype = q.shape[2], k.shape[2], q.dtype.arithmetic
    if mask is not None:
        penalty = scalar(call["mask_filter_value"], dtype)
        bias = plus(where(_visible(mask, q.shape[0], queries, keys), scalar(0, dtype), penalty), bias)
    earlier = ops.band(queries, keys, scalar(past, int64), None, 0 if call["unidirectional"] else None)
    if earlier is not None:  # a lone query sees every key
        earlier = logical_or(earlier, equal(scalar(queries, int64), scalar(1, int64)))
    return ops.join_heads(
        ops.attend(q, k, v, scale=call.get("scale") or None, bias=bias, allowed=earlier).result
    )


@extension(
    "com.microsoft.Attention",
    outputs=2,
    refuses="`do_rotary`, `past_present_share_buffer`, and masks with four axes",
    num_heads=int,
    unidirectional=0,
    qkv_hidden_sizes=tuple,
    scale=float,
    mask_filter_value=-10000.0,
    do_rotary=0,
    rotary_embedding_dim=0,
    past_present_share_buffer=0,
)
def attention(
    call: OnnxCall,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_length: Node | None = None,
) -> list[Node]:
    _refuse(do_rotary=call["do_rotary"], past_present_share_buffer=call["past_present_share_buffer"])
    projected = plus(matmul(widen(x), widen(weights)), bias)
    widths = call.get("qkv_hidden_sizes") or (projected.shape[-1] // 3,) * 3
    q, k, v = (ops.split_heads(part, call["num_heads"]) for part in _parts(projected, widths))
    if past is not None:
        k, v = (
            concat(reshaped(sliced(widen(past), 0, j, 1), past.shape[1:]), new, axis=2)
            for j, new in enumerate((k, v))
        )
    results = [_attend(call, q, k, v, past.shape[3] if past else 0, mask, attention_bias)]
    if call.wants(1):
        results.append(concat(*(reshaped(each, (1, *each.shape)) for each in (k, v)), axis=0))
    return [convert(result, x.dtype) for result in results]


@extension(
    "com.microsoft.MultiHeadAttention",
    outputs=3,
    refuses="packed inputs, a shared cache, and the scores as an output",
    num_heads=int,
    unidirectional=0,
    scale=float,
    mask_filter_value=-10000.0,
)
def multi_head_attention(
    call: OnnxCall,
    q: Node,
    k: Node | None = None,
    v: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_k: Node | None = None,
    past_v: Node | None = None,
    past_length: Node | None = None,
    indirection: Node | None = None,
) -> list[Node]:
    _refuse(past_sequence_length=past_length, cache_indirection=indirection)
    if k is None or v is None:
        raise UnsupportedError("packed inputs are not supported")
    width = q.shape[-1]
    biases = _parts(bias, (width, width, bias.size - 2 * width)) if bias else [None] * 3
    q, k, v = (
        x if x.rank == 4 else ops.split_heads(plus(x, own), call["num_heads"])
        for x, own in zip((q, k, v), biases)
    )
    if past_k is not None and past_v is not None:
        k, v = concat(past_k, k, axis=2), concat(past_v, v, axis=2)
    return [_attend(call, q, k, v, past_k.shape[2] if past_k else 0, mask, attention_bias), k, v]


def _rotated(x: Node, cos: Node, sin: Node, positions: Node, interleaved: int) -> Node:
    """One position alone is that of the first token."""
    if positions.rank < 2:
        positions = add(reshaped(convert(positions, int64), (1, 1)), iota(count=x.shape[2], dtype=int64))
    return ops.rotate(x, gather(cos, positions, axis=0), gather(sin, positions, axis=0), bool(interleaved))


@extension(
    "com.microsoft.RotaryEmbedding",
    refuses="`is_packed_batching`",
    interleaved=0,
    num_heads=0,
    rotary_embedding_dim=0,
    scale=1.0,
    is_packed_batching=0,
)
def rotary_embedding(call: OnnxCall, x: Node, positions: Node, cos: Node, sin: Node) -> Node:
    _refuse(is_packed_batching=call["is_packed_batching"])
    if call["rotary_embedding_dim"]:
        cos, sin = (sliced(table, 1, 0, call["rotary_embedding_dim"] // 2) for table in (cos, sin))
    if x.rank != 3:
        return _rotated(x, cos, sin, positions, call["interleaved"])
    heads = ops.split_heads(x, call["num_heads"] or x.shape[2] // (2 * cos.shape[1]))
    return ops.join_heads(_rotated(heads, cos, sin, positions, call["interleaved"]))


def _shares_buffer(past: Node | None, total: Size) -> bool:
    """Whether the present cache is the past one, whose other rows are then kept and not cleared.

    That is so for a donated cache, unless the model plainly makes it grow.
    """
    if past is None or not is_donated(past) or past.rank != 4:
        return False
    capacity = past.shape[2]
    if size.at_most(capacity, total):
        return capacity == total
    message = "total_sequence_length is {}, but a donated cache cannot grow, and this one holds {}"
    current_block().checks.append(placed(Check(capacity - total, message, (total, capacity))))
    return True


@extension(
    "com.microsoft.GroupQueryAttention",
    outputs=3,
    fixed=("total_length",),
    refuses="quantised or sliding caches, and the scores as an output",
    num_heads=int,
    kv_num_heads=int,
    scale=float,
    softcap=0.0,
    causal=1,
    local_window_size=-1,
    do_rotary=0,
    rotary_interleaved=0,
    smooth_softmax=-1,
    qk_output=0,
    sliding_window_cache=0,
    kv_cache_bit_width=0,
    k_quant_type="NONE",
    v_quant_type="NONE",
)
def group_query_attention(
    call: OnnxCall,
    q: Node,
    k: Node | None,
    v: Node | None,
    past_k: Node | None,
    past_v: Node | None,
    last_keys: Node,
    total_length: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    positions: Node | None = None,
    bias: Node | None = None,
    sink: Node | None = None,
    k_scale: Node | None = None,
    v_scale: Node | None = None,
) -> list[Node]:
    """Each sequence's new keys follow its own past ones, in a cache that may be longer than both."""
    _refuse(
        qk_output=call["qk_output"],
        sliding_window_cache=call["sliding_window_cache"],
        k_scale=k_scale,
        v_scale=v_scale,
    )
    heads, groups = call["num_heads"], call["kv_num_heads"]
    require(heads > 0 and groups > 0, "its counts of heads must be positive")
    if k is None or v is None:
        width = q.shape[-1] // (heads + 2 * groups)
        q, k, v = _parts(q, (heads * width, groups * width, groups * width))
    q, k, v = ops.split_heads(q, heads), ops.split_heads(k, groups), ops.split_heads(v, groups)
    batch, _, queries, _ = q.shape
    (total,) = call.sizes(reshaped(total_length, ()), "total_sequence_length")
    lengths = add(reshaped(convert(last_keys, int64), (batch,)), scalar(1, int64))
    starts = maximum(sub(lengths, scalar(queries, int64)), scalar(0, int64))
    if call["do_rotary"]:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs both caches")
        places = positions or add(along(starts, 0, 2), iota(count=queries, dtype=int64))
        q, k = (_rotated(x, cos, sin, places, call["rotary_interleaved"]) for x in (q, k))

    shared = _shares_buffer(past_k, total), _shares_buffer(past_v, total)
    keys = size.maximum(total, past_k.shape[2] if past_k else 0)

    def extended(past: Node | None, new: Node, in_place: bool) -> Node:
        zero, past = scalar(0, new.dtype), past or sliced(new, 2, 0, 0)
        if not in_place:
            kept = less(along(iota(count=keys, dtype=int64), 2, 4), along(starts, 0, 4))
            past = where(kept, pad_axis(past, zero, 2, 0, keys - past.shape[2]), zero)
        return overwrite_at(past, new, starts, axis=2)

    (k, v), window = map(extended, (past_k, past_v), (k, v), shared), call["local_window_size"]
    near = ops.band(
        queries,
        total,
        along(starts, 0, 4),
        window - 1 if window >= 0 else None,
        0 if call["causal"] else None,
    )
    allowed = ops.all_masks(near, less(iota(count=total, dtype=int64), along(lengths, 0, 4)))
    sink = along(sink, 0, 3) if sink else scalar(0, q.dtype) if call["smooth_softmax"] == 1 else None
    used = [sliced(each, 2, 0, total) for each in (k, v)]
    if shared[1]:  # past a sequence's end there may be anything, and 0 * NaN is NaN
        held = less(along(iota(count=total, dtype=int64), 2, 4), along(lengths, 0, 4))
        used[1] = where(held, used[1], scalar(0, v.dtype))
    bias = bias and sliced(bias, 3, 0, total)
    found = ops.attend(
        q, *used, scale=call.get("scale") or None, cap=call["softcap"], bias=bias, allowed=allowed, sink=sink
    )
    return [ops.join_heads(found.result), k, v]
