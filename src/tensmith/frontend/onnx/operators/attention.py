"""Attention, rotary embeddings, and updates of a cache."""

import math

from tensmith.base.dtypes import boolean, float64, int64
from tensmith.frontend.onnx.call import OnnxCall, axis_of, require_fits
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.tensors import dtype_of
from tensmith.ir.graph.node import Node, require
from tensmith.ops import attention as ops
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import less, sub
from tensmith.ops.indexing import gather
from tensmith.ops.movement import concat, pad_axis, reshaped
from tensmith.ops.overwriting import overwrite, overwrite_at
from tensmith.ops.precision import convert


@converts("Attention")
def attention(
    call: OnnxCall,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_k: Node | None = None,
    past_v: Node | None = None,
    lengths: Node | None = None,
) -> list[Node]:
    joined, dtype = q.rank == 3, q.dtype
    if joined:
        q = ops.split_heads(q, call.get("q_num_heads", 0))
        k, v = (ops.split_heads(x, call.get("kv_num_heads", 0)) for x in (k, v))
    require(q.rank == k.rank == v.rank == 4, f"it needs 3 or 4 axes in each of {q}, {k} and {v}")
    require((past_k is None) == (past_v is None), "it needs both a past key and a past value, or neither")
    queries, offset, present = q.shape[2], scalar(0, int64), None
    if past_k is not None and past_v is not None:
        require(lengths is None, "it cannot have both a past and nonpad_kv_seqlen")
        k, v = concat(past_k, k, axis=2), concat(past_v, v, axis=2)
        offset = scalar(past_k.shape[2], int64)
    keys = k.shape[2]
    if lengths is not None:
        lengths = reshaped(lengths, (q.shape[0], 1, 1, 1))
        offset, present = sub(lengths, scalar(queries, int64)), less(iota(count=keys, dtype=int64), lengths)
    bias = None
    if mask is not None:
        if mask.dtype is not boolean:
            mask = convert(mask, dtype.arithmetic)
        if mask.rank:  # a short mask hides the keys that it does not reach
            hidden = scalar(False if mask.dtype is boolean else -math.inf, mask.dtype)
            mask = pad_axis(mask, hidden, mask.rank - 1, 0, keys - mask.shape[-1])
        require_fits(mask, (*q.shape[:3], keys), "attn_mask")
        bias, mask = (None, mask) if mask.dtype is boolean else (mask, None)
    behind, ahead = (_reach(call, f"{side}_window_size") for side in ("left", "right"))
    near = ops.band(queries, keys, offset, behind, 0 if call["is_causal"] else ahead)
    if call.get("softmax_precision") and dtype_of(call["softmax_precision"]) is float64:
        q = convert(q, float64)
    allowed = ops.all_masks(mask, near, present)
    found = ops.attend(q, k, v, scale=call.get("scale"), cap=call["softcap"], bias=bias, allowed=allowed)
    scores = found.stages[call.choice("qk_matmul_output_mode", 0, 1, 2, 3)]
    return [
        convert(ops.join_heads(found.result) if joined else found.result, dtype),
        k,
        v,
        convert(scores, dtype),
    ]


def _reach(call: OnnxCall, name: str) -> int | None:
    reach: int = call.get(name, -1)
    require(reach >= -1, f"its {name} is {reach}")
    return None if reach == -1 else reach


@converts("RotaryEmbedding")
def rotary_embedding(call: OnnxCall, x: Node, cos: Node, sin: Node, positions: Node | None = None) -> Node:
    heads = ops.split_heads(x, call.get("num_heads", 0)) if x.rank == 3 else x
    if positions is not None:
        cos, sin = (gather(table, positions, axis=0) for table in (cos, sin))
    require(heads.rank == 4 and cos.rank == 3, f"{x} cannot be turned by the angles {cos}")
    shape = (*cos.shape[:2], (call["rotary_embedding_dim"] or heads.shape[3]) // 2)
    turned = ops.rotate(heads, reshaped(cos, shape), reshaped(sin, shape), bool(call["interleaved"]))
    return ops.join_heads(turned) if x.rank == 3 else turned


@converts("TensorScatter")
def tensor_scatter(call: OnnxCall, cache: Node, update: Node, starts: Node | None = None) -> Node:
    axis = axis_of(call["axis"], cache.rank)
    require(axis > 0, "its axis cannot be the batch's")
    wraps = call.choice("mode", "linear", "circular") == "circular"
    if starts is None:
        return overwrite(cache, update, axis=axis)
    require(starts.rank == 1, "the starts must be a vector of int64")
    return overwrite_at(cache, update, starts, axis, wraps)
