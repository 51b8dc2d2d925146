"""ONNX Runtime's fused attention operators, as its CPU kernels define them."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from tensmith.base.dtypes import int64
from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall, single
from tensmith.frontend.onnx.inputs import is_donated
from tensmith.frontend.onnx.operators.microsoft import matmul_integer_to_float, plus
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
from tensmith.ops.movement import along, concat, pad_axis, reshaped, same_shape, sliced
from tensmith.ops.overwriting import overwrite_at
from tensmith.ops.precision import convert, widen
from tensmith.ops.products import matmul


def _refuse(**features: object) -> None:
    if used := [name for name, value in features.items() if value]:
        raise UnsupportedError(f"{' and '.join(used)} {'is' if len(used) == 1 else 'are'} not supported")


def _check(margin: Size, message: str, *values: Size) -> None:
    """Insist that `margin` is not negative: now if that can be told, and otherwise in each run."""
    if isinstance(margin, int):
        require(margin >= 0, message.format(*values))
    else:
        current_block().checks.append(placed(Check(margin, message, values)))


def _parts(x: Node, widths: Sequence[Size]) -> list[Node]:
    x = reshaped(x, (*x.shape[:-1], sum(widths)))
    return [
        sliced(x, x.rank - 1, start, width) for start, width in zip(accumulate(widths, initial=0), widths)
    ]


def _visible(mask: Node, batch: Size, queries: Size, keys: Size) -> Node:
    """A mask is positive for each key, or for each query and key; or has each end, then any starts.

    The form of 3 * batch + 2 elements has each end, then offsets that only packed sequences need.
    """
    mask = convert(mask, int64)
    if mask.rank > 1:
        _refuse(a_mask_with_four_axes=mask.rank > 3)
        rows = (queries,) * (mask.rank - 2)
        mask = reshaped(same_shape(mask, (batch, *rows, keys)), (batch, 1, *(rows or (1,)), keys))
        return less(scalar(0, int64), mask)
    places, count = iota(count=keys, dtype=int64), mask.size
    if count == batch:
        return less(places, reshaped(mask, (batch, 1, 1, 1)))
    misses = (size.maximum(count - n, n - count) for n in (batch, 2 * batch, 3 * batch + 2))
    _check(-reduce(size.minimum, misses), "a mask of {} elements does not fit a batch of {}", count, batch)
    mask = pad_axis(reshaped(mask, (count,)), scalar(0, int64), 0, 0, batch)
    ends, starts = (along(sliced(mask, 0, first, batch), 0, 4) for first in (0, batch))
    starts = where(equal(scalar(count, int64), scalar(2 * batch, int64)), starts, scalar(0, int64))
    return logical_and(less_equal(starts, places), less(places, ends))


def _attend(
    call: OnnxCall, q: Node, k: Node, v: Node, past: Size, mask: Node | None, bias: Node | None
) -> ops.Attended:
    """A hidden key's score is lowered by `mask_filter_value`, so a row with no others is still a softmax."""
    queries, keys, dtype = q.shape[2], k.shape[2], q.dtype.arithmetic
    if mask is not None:
        penalty = scalar(call["mask_filter_value"], dtype)
        bias = plus(where(_visible(mask, q.shape[0], queries, keys), scalar(0, dtype), penalty), bias)
    earlier = ops.band(queries, keys, scalar(past, int64), None, 0 if call["unidirectional"] else None)
    if earlier is not None:  # a lone query sees every key
        earlier = logical_or(earlier, equal(scalar(queries, int64), scalar(1, int64)))
    return ops.attend(q, k, v, scale=call.get("scale") or None, bias=bias, allowed=earlier)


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
    projected = plus(matmul(widen(x), widen(weights)), bias)
    return [convert(y, x.dtype) for y in _self_attention(call, projected, mask, past, attention_bias)]


@extension(
    "com.microsoft.QAttention",
    outputs=2,
    refuses="`do_rotary`, `past_present_share_buffer`, and masks with four axes",
    num_heads=int,
    unidirectional=0,
    scale=float,
    mask_filter_value=-10000.0,
    do_rotary=0,
    past_present_share_buffer=0,
)
def quantized_attention(
    call: OnnxCall,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
) -> list[Node]:
    x_scale, x_zero = single(x_scale), x_zero and single(x_zero)
    projected = matmul_integer_to_float(call, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return [convert(y, bias.dtype) for y in _self_attention(call, widen(projected), mask, past, None)]


def _self_attention(
    call: OnnxCall, projected: Node, mask: Node | None, past: Node | None, bias: Node | None
) -> list[Node]:
    _refuse(do_rotary=call["do_rotary"], past_present_share_buffer=call["past_present_share_buffer"])
    if mask is not None and mask.rank == 2 and mask.shape[1] == 1:
        mask = None  # it adds the same to all of a row's scores
    widths = call.get("qkv_hidden_sizes") or (projected.shape[-1] // 3,) * 3
    q, k, v = (ops.split_heads(part, call["num_heads"]) for part in _parts(projected, widths))
    if past is not None:
        k, v = (
            concat(reshaped(sliced(widen(past), 0, j, 1), past.shape[1:]), new, axis=2)
            for j, new in enumerate((k, v))
        )
    results = [ops.join_heads(_attend(call, q, k, v, past.shape[3] if past else 0, mask, bias).result)]
    if call.wants(1):
        results.append(concat(*(reshaped(each, (1, *each.shape)) for each in (k, v)), axis=0))
    return results


@extension(
    "com.microsoft.MultiHeadAttention",
    outputs=4,
    refuses="packed inputs, a shared cache, and the scores as an output if it is unidirectional",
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
    _refuse(the_output_qk_with_unidirectional=call.wants(3) and call["unidirectional"])
    require((past_k is None) == (past_v is None), "it needs both past_key and past_value, or neither")
    width = q.shape[-1]
    biases = _parts(bias, (width, width, bias.size - 2 * width)) if bias else [None] * 3
    q, k, v = (
        x if x.rank == 4 else ops.split_heads(plus(x, own), call["num_heads"])
        for x, own in zip((q, k, v), biases)
    )
    if past_k is not None and past_v is not None:
        k, v = concat(past_k, k, axis=2), concat(past_v, v, axis=2)
    found = _attend(call, q, k, v, past_k.shape[2] if past_k else 0, mask, attention_bias)
    return [ops.join_heads(found.result), k, v, found.stages[2]]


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
    """ONNX Runtime takes `scale` and makes no use of it."""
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
    _check(capacity - total, message, total, capacity)
    return True


def _places(positions: Node | None, starts: Node, queries: Size, total: Size) -> Node:
    """A first prompt, which has no past, counts on from the very first of `positions`."""
    steps = iota(count=queries, dtype=int64)
    if positions is None:
        return add(along(starts, 0, 2), steps)
    require(positions.rank == 2, f"its position_ids must be a matrix, but are {positions}")
    given = sliced(convert(positions, int64), 1, 0, queries)
    counted = add(sliced(sliced(given, 0, 0, 1), 1, 0, 1), steps)
    return where(equal(scalar(total, int64), scalar(queries, int64)), counted, given)


@extension(
    "com.microsoft.GroupQueryAttention",
    outputs=4,
    fixed=("total_length",),
    refuses="quantised or sliding caches, norms of Q and K, `query_seqlens`, and the scores as an output",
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
    qk_norm_epsilon=float,
    q_norm_epsilon=float,
    k_norm_epsilon=float,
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
    q_norm: Node | None = None,
    k_norm: Node | None = None,
    query_lengths: Node | None = None,
) -> list[Node]:
    """Each sequence's new keys follow its own past ones, in a cache that may be longer than both.

    A layer that shares another's cache has no new keys: its queries are those of the last past ones.
    """
    _refuse(
        qk_output=call["qk_output"] or call.wants(3),
        sliding_window_cache=call["sliding_window_cache"],
        k_scale=k_scale,
        v_scale=v_scale,
        k_quant_type=call["k_quant_type"] != "NONE",
        v_quant_type=call["v_quant_type"] != "NONE",
        q_norm_weight=q_norm,
        k_norm_weight=k_norm,
        query_seqlens=query_lengths,
    )
    require((k is None) == (v is None), "it needs both key and value, or neither")
    require((past_k is None) == (past_v is None), "it needs both past_key and past_value, or neither")
    heads, groups = call["num_heads"], call["kv_num_heads"]
    require(heads > 0 and groups > 0, "its counts of heads must be positive")
    if k is None or v is None:
        width = q.shape[-1] // (heads + 2 * groups)
        q, k, v = _parts(q, (heads * width, groups * width, groups * width))
    q, k, v = ops.split_heads(q, heads), ops.split_heads(k, groups), ops.split_heads(v, groups)
    batch, _, queries, _ = q.shape
    (total,) = call.sizes(reshaped(total_length, ()), "total_sequence_length")
    lengths = add(reshaped(convert(last_keys, int64), (batch,)), scalar(1, int64))
    fresh, capacity = k.shape[2], past_k.shape[2] if past_k else 0
    if fresh != queries:
        _check(fresh * (fresh - queries), "it has {} new keys, but takes none or {}", fresh, queries)
        _check(queries - fresh, "it has {} new keys, but takes none or {}", fresh, queries)
        _check(capacity + (fresh - 1) * total, "it has no new keys, and {} past ones of {}", capacity, total)
    starts, ends = (maximum(sub(lengths, scalar(n, int64)), scalar(0, int64)) for n in (queries, fresh))
    ends = starts if fresh == queries else ends
    if call["do_rotary"]:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs both caches")
        places = _places(positions, starts, queries, total)
        own = places if fresh == queries else sliced(places, 1, 0, fresh)
        q, k = (_rotated(x, cos, sin, at, call["rotary_interleaved"]) for x, at in ((q, places), (k, own)))

    shared = _shares_buffer(past_k, total), _shares_buffer(past_v, total)
    keys = size.maximum(total, capacity)

    def extended(past: Node | None, new: Node, in_place: bool) -> Node:
        zero, past = scalar(0, new.dtype), past or sliced(new, 2, 0, 0)
        if not in_place:
            kept = less(along(iota(count=keys, dtype=int64), 2, 4), along(ends, 0, 4))
            past = where(kept, pad_axis(past, zero, 2, 0, keys - past.shape[2]), zero)
        return overwrite_at(past, new, ends, axis=2)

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
