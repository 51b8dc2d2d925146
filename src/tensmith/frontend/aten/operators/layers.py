"""Matrix products, attention and the normalisations."""

from collections.abc import Sequence
from typing import Any

from tensmith.base.dtypes import boolean, int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, axis_of, converts
from tensmith.frontend.aten.operators.elementwise import scaled
from tensmith.frontend.aten.operators.indexing import at_least_vector
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node
from tensmith.ops import normalization
from tensmith.ops.attention import all_masks, attend, band
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, mul
from tensmith.ops.movement import along, expand, moved, reshaped
from tensmith.ops.precision import convert, rounds_once, widen
from tensmith.ops.products import any_matmul
from tensmith.ops.reduction import mean_and_variance


@converts("mm.default", "bmm.default", "matmul")
def matmul(call: AtenCall, a: Node, b: Node) -> Node:
    return any_matmul(a, b)


@converts("addmm.default")
@rounds_once
def addmm(call: AtenCall, bias: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    result = scaled(any_matmul(a, b), alpha)
    return result if beta == 0 else add(result, scaled(bias, beta))


@converts("linear")
@rounds_once
def linear(call: AtenCall, x: Node, weight: Node, bias: Node | None = None) -> Node:
    result = any_matmul(x, moved(weight, 0, weight.rank - 1))
    return result if bias is None else add(result, bias)


@converts("_softmax", "_log_softmax")
def softmax(call: AtenCall, x: Node, dim: int, half_to_float: bool) -> Node:
    apply = normalization.log_softmax if "log" in str(call.node.target) else normalization.softmax
    return reshaped(apply(at_least_vector(convert(x, call.dtype)), axis_of(dim, x)), x.shape)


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
    if dropout_p:
        raise UnsupportedError("attention with dropout is not supported: call eval() on the module")
    if isinstance(scale, Node):
        q, scale = mul(widen(q), convert(scale, q.dtype.arithmetic)), 1
    batch = call.shape[:-3]

    def four_axes(x: Node) -> Node:
        x = reshaped(x, (*(1,) * (4 - x.rank), *x.shape))
        if len(batch) > 1:
            x = reshaped(expand(x, shape=(*batch, *x.shape[-3:])), (product(batch), *x.shape[-3:]))
        return x

    q, k, v = map(four_axes, (q, k, v))
    if q.shape[1] == 1 != k.shape[1]:
        q = expand(q, shape=(q.shape[0], k.shape[1], *q.shape[2:]))
    mask = attn_mask and four_axes(attn_mask)
    allowed, bias = (mask, None) if mask and mask.dtype is boolean else (None, mask)
    causal = band(q.shape[2], k.shape[2], scalar(0, int64), None, 0) if is_causal else None
    result = attend(q, k, v, scale=scale, bias=bias, allowed=all_masks(allowed, causal)).result
    return reshaped(convert(result, call.dtype), call.shape)


@converts("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    call: AtenCall, q: Node, k: Node, v: Node, dropout_p: float = 0, is_causal: bool = False, **options: Any
) -> list[Node]:
    return [attention(call, q, k, v, dropout_p=dropout_p, is_causal=is_causal, **options)]


def _affine(call: AtenCall, x: Node, scale: Node | None, bias: Node | None, axis: int | None = None) -> Node:
    """`scale` and `bias` lie along `axis`, or else along the last axes."""
    for vector, apply in ((scale, mul), (bias, add)):
        if vector is not None:
            x = apply(x, convert(vector if axis is None else along(vector, axis, x.rank), x.dtype))
    return convert(x, call.dtype)


def _with_statistics(call: AtenCall, result: Node, *statistics: Node) -> list[Node]:
    parts = (call.result(number) for number in (1, 2))
    return [result, *(reshaped(convert(x, part.dtype), part.shape) for x, part in zip(statistics, parts))]


@converts("native_layer_norm")
def layer_norm(
    call: AtenCall, x: Node, shape: Sequence[Size], scale: Node | None, bias: Node | None, epsilon: float
) -> list[Node]:
    standard, *statistics = normalization.standardize(x, x.rank - len(shape), epsilon)
    return _with_statistics(call, _affine(call, standard, scale, bias), *statistics)


@converts("native_group_norm")
def group_norm(call: AtenCall, x: Node, scale: Node | None, bias: Node | None, *sizes: Any) -> list[Node]:
    *_, groups, epsilon = sizes
    standard, *statistics = normalization.standardize_groups(x, groups, epsilon)
    return _with_statistics(call, _affine(call, standard, scale, bias, 1), *statistics)


@converts("_native_batch_norm_legit_no_training")
def batch_norm(
    call: AtenCall,
    x: Node,
    scale: Node | None,
    bias: Node | None,
    centre: Node,
    variance: Node,
    momentum: float,
    epsilon: float,
) -> list[Node]:
    one, zero = (expand(scalar(value, x.dtype), shape=centre.shape) for value in (1, 0))
    return [normalization.batch_norm(x, scale or one, bias or zero, centre, variance, epsilon)]


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_of_batch(
    call: AtenCall,
    x: Node,
    scale: Node | None,
    bias: Node | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Node]:
    """With the batch's own statistics, which is also how instance normalisation arrives."""
    statistics = [reshaped(each, x.shape[1:2]) for each in mean_and_variance(x, (0, *range(2, x.rank)))]
    return batch_norm(call, x, scale, bias, statistics[0], statistics[1], momentum, epsilon)


@converts("_native_batch_norm_legit_functional")
def batch_norm_in_training(call: AtenCall, *arguments: object) -> list[Node]:
    raise UnsupportedError("batch normalisation in training mode is not supported: call eval() on the module")
