"""Attention, rotary embeddings, and updates of a cache."""

import math

from tensmith.base.dtypes import boolean, float64, int64
from tensmith.frontend.onnx.call import OnnxCall, axis_of, require_fits
from tensmith.frontend.onnx.protos import GraphProto
from tensmith.frontend.onnx.registry import converts, extension
from tensmith.frontend.onnx.tensors import dtype_of
from tensmith.frontend.onnx.values import only_tensors
from tensmith.ir.expr.size import maximum
from tensmith.ir.graph.node import Node, require
from tensmith.ops import attention as ops
from tensmith.ops.arithmetic import reciprocal
from tensmith.ops.creation import iota, scalar, settle
from tensmith.ops.elementwise import less, mul, sqrt, sub
from tensmith.ops.indexing import gather
from tensmith.ops.movement import concat, pad_axis, reshaped, same_shape, transpose
from tensmith.ops.normalization import softmax
from tensmith.ops.overwriting import overwrite, overwrite_at
from tensmith.ops.precision import convert, widen
from tensmith.ops.products import matmul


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


@extension(
    "ai.onnx.preview.FlexAttention",
    scale=float,
    softmax_precision=int,
    score_mod=GraphProto,
    prob_mod=GraphProto,
)
def flex_attention(call: OnnxCall, q: Node, k: Node, v: Node) -> Node:
    require(q.rank == k.rank == v.rank == 4, f"it needs four axes in each of {q}, {k} and {v}")
    require(
        q.dtype is k.dtype is v.dtype and q.dtype.is_float, f"{q}, {k} and {v} must be floats of one type"
    )
    precision = dtype_of(call["softmax_precision"]) if call.get("softmax_precision") else q.dtype.arithmetic
    require(precision.is_float, f"its softmax_precision cannot be {precision}")
    batch, heads, queries, width = q.shape
    groups = k.shape[1]

    def product(a: Node, b: Node) -> Node:
        """Neighbouring heads of `a` share one of `b`."""
        grouped = reshaped(a, (batch, groups, heads // maximum(groups, 1), queries, a.shape[3]))
        result = matmul(grouped, reshaped(convert(b, a.dtype), (b.shape[0], groups, 1, *b.shape[2:])))
        return reshaped(result, (batch, heads, queries, b.shape[3]))

    def modified(x: Node, name: str) -> Node:
        x = convert(x, precision)
        results = only_tensors(call[name](x), f"the results of {name}") if call.get(name) else [x]
        require([y.dtype for y in results] == [precision], f"its {name} must give one tensor of {precision}")
        return same_shape(results[0], x.shape)

    scores = product(widen(q), transpose(k, order=(0, 1, 3, 2)))
    scale = call.get("scale")
    factor = reciprocal(sqrt(scalar(width, scores.dtype))) if scale is None else scalar(scale, scores.dtype)
    weights = softmax(widen(modified(mul(scores, settle(factor)), "score_mod")), 3)
    return convert(product(widen(modified(weights, "prob_mod")), v), q.dtype)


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
