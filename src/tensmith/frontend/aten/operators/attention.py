"""Attention, its gradient, and the fused layers that `nn.TransformerEncoder` runs in eval mode."""

import math
from typing import Any

from tensmith.base.dtypes import boolean, int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, converts
from tensmith.ir.expr.size import product
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops.activation import relu
from tensmith.ops.arithmetic import rsqrt
from tensmith.ops.attention import Attended, all_masks, attend, band, join_heads, split_heads
from tensmith.ops.creation import scalar, settle
from tensmith.ops.movement import expand, moved, repeat, reshaped, sliced
from tensmith.ops.normalization import layer_norm
from tensmith.ops.precision import convert, widen
from tensmith.ops.products import matmul
from tensmith.ops.reduction import extreme, mean, reduce, total


def _attended(q: Node, k: Node, v: Node, mask: Node | None, is_causal: bool, scale: float | None) -> Attended:
    allowed, bias = (mask, None) if mask and mask.dtype is boolean else (None, mask)
    causal = band(q.shape[2], k.shape[2], scalar(0, int64), None, 0) if is_causal else None
    return attend(q, k, v, scale=scale, bias=bias, allowed=all_masks(allowed, causal))


def _require_no_dropout(share: float) -> None:
    if share:
        raise UnsupportedError("attention with dropout is not supported: call eval() on the module")


@converts("scaled_dot_product_attention")
def attention(
    call: AtenCall,
    q: Node,
    k: Node,
    v: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | Node | None = None,
    enable_gqa: bool = False,
) -> Node:
    _require_no_dropout(dropout_p)
    if isinstance(scale, Node):
        q, scale = ops.mul(widen(q), convert(scale, q.dtype.arithmetic)), 1
    batch = call.shape[:-3]

    def four_axes(x: Node) -> Node:
        x = reshaped(x, (*(1,) * (4 - x.rank), *x.shape))
        if len(batch) > 1:
            x = reshaped(expand(x, shape=(*batch, *x.shape[-3:])), (product(batch), *x.shape[-3:]))
        return x

    q, k, v = map(four_axes, (q, k, v))
    if q.shape[1] == 1 != k.shape[1]:
        q = expand(q, shape=(q.shape[0], k.shape[1], *q.shape[2:]))
    result = _attended(q, k, v, attn_mask and four_axes(attn_mask), is_causal, scale).result
    return reshaped(convert(result, call.dtype), call.shape)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    call: AtenCall, q: Node, k: Node, v: Node, dropout_p: float = 0, is_causal: bool = False, **options: Any
) -> list[Node]:
    """Training also reads the logarithm of each row's sum, which is 0 for a query with no key."""
    if not call.reads(1):
        return [attention(call, q, k, v, dropout_p=dropout_p, is_causal=is_causal, **options)]
    _require_no_dropout(dropout_p)
    scores = _attended(widen(q), k, v, options.get("attn_mask"), is_causal, options.get("scale")).stages[2]
    peak, one = reduce(scores, combiner="fmax", axes=(3,)), scalar(1, scores.dtype)
    peak = ops.where(ops.equal(peak, scalar(-math.inf, peak.dtype)), scalar(0, peak.dtype), peak)
    sums = ops.maximum(total(ops.exp_of_nonpositive(ops.sub(scores, peak)), (3,)), one)
    logarithms = ops.add(ops.log(sums), peak)
    result = matmul(_probabilities(scores, logarithms), _for_each_head(v, q))
    return [convert(result, call.dtype), reshaped(logarithms, q.shape[:3])]


def _probabilities(scores: Node, logarithms: Node) -> Node:
    return ops.exp(ops.sub(scores, logarithms))


def _for_each_head(x: Node, q: Node) -> Node:
    """Keys or values, where query heads may share them."""
    times = 1 if q.shape[1] == x.shape[1] else q.shape[1] // x.shape[1]
    return widen(x) if times == 1 else repeat(widen(x), axis=1, times=times)


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    call: AtenCall, *operands: Any, attn_mask: Node | None = None, scale: float | None = None
) -> list[Node]:
    *tensors, dropout_p, is_causal = operands
    _require_no_dropout(dropout_p)
    gradient, q, k, v, result, logarithms = map(widen, tensors)
    scores = _attended(q, k, v, attn_mask, is_causal, scale).stages[2]
    weights = _probabilities(scores, reshaped(logarithms, (*logarithms.shape, 1)))
    of_weights = matmul(gradient, moved(_for_each_head(v, q), 2, 3))
    factor = rsqrt(scalar(q.shape[3], q.dtype)) if scale is None else scalar(scale, q.dtype)
    centred = ops.sub(of_weights, total(ops.mul(gradient, result), (3,)))
    of_scores = ops.mul(ops.mul(centred, settle(factor)), weights)

    def shared(x: Node) -> Node:
        if x.shape[1] == k.shape[1]:
            return x
        groups = reshaped(x, (*k.shape[:2], x.shape[1] // k.shape[1], *x.shape[2:]))
        return reshaped(total(groups, (2,)), (*k.shape[:2], *x.shape[2:]))

    of_q = matmul(of_scores, _for_each_head(k, q))
    of_k, of_v = (shared(matmul(moved(a, 2, 3), b)) for a, b in ((of_scores, q), (weights, gradient)))
    return [convert(each, call.dtype) for each in (of_q, of_k, of_v)]


def _project(x: Node, weight: Node, bias: Node) -> Node:
    return convert(ops.add(matmul(widen(x), moved(widen(weight), 0, 1)), widen(bias)), x.dtype)


def _multi_head(
    sources: list[Node], heads: int, weights: list[Node], mask: Node | None, mask_type: int | None
) -> tuple[Node, Node]:
    """The result and the probabilities. Any mask counts as bool here, and a query with no key gives NaN."""
    weight, bias, *last = weights
    width = weight.shape[1]
    q, k, v = (
        split_heads(_project(x, *(sliced(w, 0, place * width, width) for w in (weight, bias))), heads)
        for place, x in enumerate(sources)
    )
    allowed = mask and ops.logical_not(convert(mask, boolean))
    if allowed and mask_type == 1 and allowed.rank == 2:  # it marks each sequence's padding
        allowed = reshaped(allowed, (allowed.shape[0], 1, 1, allowed.shape[1]))
    attended = attend(q, k, v, allowed=allowed)
    results = [attended.result, attended.stages[3]]
    if allowed:
        has_key = extreme(allowed, "max", (allowed.rank - 1,))
        results = [ops.where(has_key, x, scalar(math.nan, x.dtype)) for x in results]
    return _project(join_heads(results[0]), *last), results[1]


@converts("_native_multi_head_attention")
def multi_head_attention(call: AtenCall, *arguments: Any) -> list[Node]:
    named = call.named(arguments)
    result, weights = _multi_head(
        list(arguments[:3]), named["num_head"], list(arguments[5:9]), named["mask"], named["mask_type"]
    )
    if not named["need_weights"]:
        return [result]
    if named["average_attn_weights"]:
        weights = reshaped(mean(weights, (1,)), (weights.shape[0], *weights.shape[2:]))
    return [result, weights]


@converts("_transformer_encoder_layer_fwd")
def encoder_layer(call: AtenCall, *arguments: Any) -> Node:
    named = call.named(arguments)
    x: Node = arguments[0]

    def attention_block(y: Node) -> Node:
        weights = list(arguments[3:7])
        return _multi_head([y] * 3, named["num_heads"], weights, named["mask"], named["mask_type"])[0]

    def feed_forward(y: Node) -> Node:
        hidden = _project(y, named["ffn_weight_1"], named["ffn_bias_1"])
        activation = ops.gelu if named["use_gelu"] else relu
        return _project(activation(hidden), named["ffn_weight_2"], named["ffn_bias_2"])

    def norm(y: Node, number: int) -> Node:
        return layer_norm(y, named[f"norm_weight_{number}"], named[f"norm_bias_{number}"], 2, named["eps"])[0]

    for number, block in enumerate((attention_block, feed_forward), 1):
        x = ops.add(x, block(norm(x, number))) if named["norm_first"] else norm(ops.add(x, block(x)), number)
    return x
