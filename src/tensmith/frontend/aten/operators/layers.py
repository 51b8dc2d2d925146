"""Matrix products, softmax, the normalisations and the negative log likelihood."""

from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

from tensmith.base.dtypes import int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, axis_of, converts, tensor
from tensmith.frontend.aten.operators.elementwise import scaled
from tensmith.frontend.aten.operators.indexing import at_least_vector
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node
from tensmith.ops import normalization
from tensmith.ops.arithmetic import rsqrt
from tensmith.ops.creation import iota, scalar
from tensmith.ops.determinant import determinant
from tensmith.ops.einsum import einsum
from tensmith.ops.elementwise import add, div, equal, mul, neg, sub, where
from tensmith.ops.indexing import checked, gather
from tensmith.ops.movement import along, channels_first, channels_last, expand, moved, reshaped
from tensmith.ops.precision import convert, rounds_once, widen
from tensmith.ops.products import any_matmul
from tensmith.ops.reduction import mean_and_variance


@converts("mm.default", "bmm.default", "matmul")
def matmul(call: AtenCall, a: Node, b: Node) -> Node:
    return any_matmul(a, b)


@converts("addmm.default", "addmv")
@rounds_once
def addmm(call: AtenCall, bias: Node, a: Node, b: Node, beta: Any = 1, alpha: Any = 1) -> Node:
    result = scaled(any_matmul(a, b), alpha)
    return result if beta == 0 else add(result, scaled(bias, beta))


@converts("addbmm")
def add_products(call: AtenCall, bias: Node, a: Node, b: Node, **factors: Any) -> Node:
    """A sum of products is one product with a longer inner axis."""
    depth = b.shape[0] * b.shape[1]
    return addmm(
        call, bias, reshaped(moved(a, 0, 1), (a.shape[1], depth)), reshaped(b, (depth, b.shape[2])), **factors
    )


@converts("_trilinear")
def trilinear(call: AtenCall, *arguments: Any) -> Node:
    """Each of three operands lacks some of the axes, and some are summed over. It is `nn.Bilinear`."""
    rank = arguments[0].rank + len(arguments[3])
    a, b, c, result = (
        "".join(ascii_lowercase[axis] for axis in range(rank) if axis not in {n % rank for n in lacking})
        for lacking in arguments[3:7]
    )
    return einsum(f"{a},{b},{c}->{result}", *arguments[:3])


@converts("_linalg_det")
def det(call: AtenCall, x: Node) -> list[Node]:
    return [determinant(x)]


@converts("linear")
@rounds_once
def linear(call: AtenCall, x: Node, weight: Node, bias: Node | None = None) -> Node:
    result = any_matmul(x, moved(weight, 0, weight.rank - 1))
    return result if bias is None else add(result, bias)


@converts("_softmax", "_log_softmax")
def softmax(call: AtenCall, x: Node, dim: int, half_to_float: bool) -> Node:
    apply = normalization.log_softmax if "log" in call.name else normalization.softmax
    return reshaped(apply(at_least_vector(convert(x, call.dtype)), axis_of(dim, x)), x.shape)


@converts("nll_loss_backward", "nll_loss2d_backward")
def likelihood_backward(call: AtenCall, gradient: Node, x: Node, target: Node, *settings: Any) -> Node:
    """A comparison with each class fuses into the softmax's gradient, where a scatter would not."""
    weight, reduction, ignored, total_weight = settings
    axis = min(1, x.rank - 1)
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    target, gradient = reshaped(convert(target, int64), shape), neg(widen(gradient))
    gradient = reshaped(gradient, shape if reduction == 0 else ())
    if reduction == 1:  # the mean
        gradient = div(gradient, widen(total_weight))
    skipped, zero = equal(target, scalar(ignored, int64)), scalar(0, gradient.dtype)
    target = checked(where(skipped, scalar(0, int64), target), extent=x.shape[axis], from_end=False)
    if weight is not None:
        gradient = mul(gradient, gather(widen(weight), target, axis=0))
    classes = along(iota(count=x.shape[axis], dtype=int64), axis, x.rank)
    return convert(where(equal(classes, target), where(skipped, zero, gradient), zero), call.dtype)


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


def _batch_norm(
    call: AtenCall, x: Node, affine: Sequence[Node | None], running: Sequence[Node | None], epsilon: float
) -> list[Node]:
    """With given statistics. The other results are empty."""
    scale, bias = (v or expand(scalar(n, x.dtype), shape=x.shape[1:2]) for v, n in zip(affine, (1, 0)))
    centre, variance = running
    if centre is None or variance is None:
        raise UnsupportedError("batch normalisation in eval mode needs running statistics")
    return [normalization.batch_norm(x, scale, bias, centre, variance, epsilon), *map(call.zeros, (1, 2))]


def _batch_norm_in_training(
    call: AtenCall, x: Node, affine: Sequence[Node | None], running: Sequence[Node], *settings: Any
) -> list[Node]:
    """The result, the batch's mean and inverse deviation, and then the new running statistics."""
    momentum, epsilon = (tensor(each, x.dtype.arithmetic) for each in settings)
    image, one = channels_last(widen(x)), scalar(1, x.dtype.arithmetic)
    centre, variance = mean_and_variance(image, tuple(range(x.rank - 1)))
    factor = rsqrt(add(variance, epsilon))
    standard = channels_first(mul(sub(image, centre), factor))
    count = scalar(product(image.shape[:-1]), one.dtype)
    updated = []
    for old, new in zip(running, (centre, mul(variance, div(count, sub(count, one))))):
        kept = mul(convert(old, one.dtype), sub(one, momentum))
        updated.append(convert(add(kept, mul(reshaped(new, old.shape), momentum)), old.dtype))
    return [
        *_with_statistics(call, _affine(call, standard, affine[0], affine[1], 1), centre, factor),
        *updated,
    ]


@converts("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def batch_norm(call: AtenCall, x: Node, *arguments: Any) -> list[Node]:
    return _batch_norm(call, x, arguments[:2], arguments[2:4], arguments[-1])


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_of_batch(call: AtenCall, x: Node, *arguments: Any) -> list[Node]:
    """This is also how instance normalisation arrives."""
    return _batch_norm_in_training(call, x, arguments[:2], (), *arguments[-2:])


@converts("_native_batch_norm_legit_functional")
def batch_norm_with_updates(call: AtenCall, x: Node, *arguments: Any) -> list[Node]:
    affine, running, (training, momentum, epsilon) = arguments[:2], arguments[2:4], arguments[4:]
    if training:
        return _batch_norm_in_training(call, x, affine, running, momentum, epsilon)
    return [*_batch_norm(call, x, affine, running, epsilon), *running]


@converts("_batch_norm_with_update_functional")
def batch_norm_with_workspace(call: AtenCall, x: Node, *arguments: Any) -> list[Node]:
    results = _batch_norm_in_training(call, x, arguments[:2], arguments[2:4], *arguments[4:])
    return [*results[:3], call.zeros(3), *results[3:]]
