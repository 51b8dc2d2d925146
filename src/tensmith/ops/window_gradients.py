"""The gradients of convolution and pooling. Images are channels-last."""

from tensmith.base.dtypes import int64
from tensmith.ir.expr.formula import Formula, Tensor, compute, sum_over
from tensmith.ir.expr.index import Shape, flatten
from tensmith.ir.expr.scalar import Expr, equal, select
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node, op, require
from tensmith.ops.convolution import overlap_add
from tensmith.ops.movement import expand, moved, reshaped, transpose
from tensmith.ops.products import matmul
from tensmith.ops.reduction import total
from tensmith.ops.windows import Window, over_window


def _patches_shape(x: Node | Tensor, windows: tuple[Window, ...]) -> Shape:
    return (x.shape[0], *(w.count for w in windows), *(w.size for w in windows), x.shape[-1])


@op
def patches(x: Tensor, *, windows: tuple[Window, ...]) -> Formula:
    """`[batch, *steps, *taps, channels]`: what lies under each window, with zeros for padding (im2col)."""
    end = len(windows) + 1
    return compute(
        x.dtype, _patches_shape(x, windows), lambda *i: over_window(x, windows, i[:end], i[end:-1], i[-1], 0)
    )


@op
def depthwise_correlation(x: Tensor, gradient: Tensor, *, windows: tuple[Window, ...]) -> Formula:
    """`[batch, *taps, channels]`: each image's share of the gradient of a depthwise filter."""

    def element(n: Size, *i: Size) -> Expr:
        def term(*steps: Size) -> Expr:
            return over_window(x, windows, (n, *steps), i[:-1], i[-1], 0) * gradient[n, *steps, i[-1]]

        return sum_over(gradient.shape[1:-1], term)

    return compute(x.dtype, (x.shape[0], *(w.size for w in windows), x.shape[-1]), element)


def filter_gradient(x: Node, gradient: Node, windows: tuple[Window, ...], groups: int) -> Node:
    """`[filters, *taps, channels / groups]`, from a convolution's input and the gradient of its result."""
    taps, depth, filters = [w.size for w in windows], x.shape[-1] // groups, gradient.shape[-1]
    if depth == 1 and filters == groups:
        sums = total(depthwise_correlation(x, gradient, windows=windows), (0,))
        return transpose(sums, order=(sums.rank - 1, *range(1, sums.rank - 1), 0))
    pixels = product(gradient.shape[:-1])
    columns = moved(reshaped(patches(x, windows=windows), (pixels, product(taps), groups, depth)), 2, 0)
    rows = transpose(reshaped(gradient, (pixels, groups, filters // groups)), order=(1, 2, 0))
    sums = matmul(rows, reshaped(columns, (groups, pixels, product(taps) * depth)))
    return reshaped(sums, (filters, *taps, depth))


@op
def at_chosen_tap(gradient: Tensor, places: Tensor, *, windows: tuple[Window, ...], space: Shape) -> Formula:
    """Patches that hold each window's gradient at its place in the image, and zeros at its other taps."""
    require(places.dtype is int64, "the places must be int64")
    end = len(windows) + 1

    def element(*i: Size) -> Expr:
        pixel = flatten([w.position(step, tap) for w, step, tap in zip(windows, i[1:], i[end:])], space)
        return select(equal(places[*i[:end], i[-1]], pixel), gradient[*i[:end], i[-1]], 0)

    return compute(gradient.dtype, _patches_shape(gradient, windows), element)


def max_pool_gradient(gradient: Node, places: Node, windows: tuple[Window, ...], space: Shape) -> Node:
    """`places` are those of `place_in_window`."""
    chosen = at_chosen_tap(gradient, places, windows=windows, space=space)
    return overlap_add(chosen, windows=windows, space=space)


def sum_pool_gradient(gradient: Node, windows: tuple[Window, ...], space: Shape) -> Node:
    single = reshaped(gradient, (*gradient.shape[:-1], *(1,) * len(windows), gradient.shape[-1]))
    return overlap_add(expand(single, shape=_patches_shape(gradient, windows)), windows=windows, space=space)
