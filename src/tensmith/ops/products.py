"""Matrix products and convolution."""

from tensmith.base.dtypes import DType
from tensmith.ir.expr.dots import Dot
from tensmith.ir.expr.formula import Formula, Tensor, compute, sum_over
from tensmith.ir.expr.scalar import Expr, cast
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, op, require, require_equal
from tensmith.ops.broadcasting import broadcast_index, broadcast_shapes
from tensmith.ops.indexing import at_index
from tensmith.ops.movement import reshaped
from tensmith.ops.windows import Window, over_window


def _result_type(a: Tensor, b: Tensor, dot: Dot | None) -> DType:
    """With a `dot`, the operands have its low-precision types, and a depth that fills whole lanes."""
    if dot is not None:
        assert (a.dtype, b.dtype, b.shape[-2] % dot.length) == (dot.left, dot.right, 0)
        return dot.total
    require(a.dtype is b.dtype, "the operands' types differ")
    require(a.dtype.kind != "bool", "bool is not a valid type for it")
    return a.dtype


def _times(a: Expr, b: Expr, dtype: DType) -> Expr:
    return cast(a, dtype.arithmetic) * cast(b, dtype.arithmetic)


@op
def matmul(a: Tensor, b: Tensor, *, dot: Dot | None = None) -> Formula:
    """`[..., m, k]` by `[..., k, n]`, broadcasting the leading axes."""
    dtype = _result_type(a, b, dot)
    require(a.rank >= 2 and b.rank >= 2, "both operands need two axes or more")
    require_equal(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def element(*i: Size) -> Expr:
        left, right = (broadcast_index(i[:-2], batch, x.shape[:-2]) for x in (a, b))
        return sum_over((b.shape[-2],), lambda k: _times(a[*left, i[-2], k], b[*right, k, i[-1]], dtype))

    return compute(dtype, (*batch, a.shape[-2], b.shape[-1]), element)


def any_matmul(a: Node, b: Node) -> Node:
    """A vector is a row on the left and a column on the right, and the result loses that axis."""
    require(a.rank > 0 and b.rank > 0, "it cannot multiply a scalar")
    left = reshaped(a, (1, *a.shape)) if a.rank == 1 else a
    right = reshaped(b, (*b.shape, 1)) if b.rank == 1 else b
    result = matmul(left, right)
    kept = [size for size, operand in zip(result.shape[-2:], (a, b)) if operand.rank > 1]
    return reshaped(result, (*result.shape[:-2], *kept))


@op
def chosen_matmul(x: Tensor, w: Tensor, choices: Tensor) -> Formula:
    """Each row of `[m, k]` by each matrix of `[groups, k, n]` that its row of `[m, s]` chooses."""
    require(x.dtype is w.dtype, "the operands' types differ")
    require((x.rank, w.rank, choices.rank) == (2, 3, 2), "it needs rows, matrices and a matrix of choices")
    require_equal(x.shape[1], w.shape[1], "the inner sizes of a matrix product")
    require_equal(x.shape[0], choices.shape[0], "the counts of rows and of their choices")

    def element(i: Size, s: Size, j: Size) -> Expr:
        def product_with(group: Size) -> Expr:
            return sum_over((x.shape[1],), lambda k: x[i, k] * w[group, k, j])

        return at_index(choices[i, s], w.shape[0], product_with, from_end=False)

    return compute(x.dtype, (*choices.shape, w.shape[2]), element)


@op
def conv(
    x: Tensor,
    w: Tensor,
    *,
    windows: tuple[Window, ...],
    groups: int,
    dot: Dot | None = None,
    winograd: bool = False,
) -> Formula:
    """Convolve `[batch, *space, channels]`, zero-padded, with `[*window, channels / groups, filters]`.

    `winograd` promises that its int16 operands are small enough for Winograd's method to be exact.
    """
    dtype = _result_type(x, w, dot)
    require(x.rank == w.rank == len(windows) + 2, "the input, weights and window differ in rank")
    depth, filters = w.shape[-2:]
    require(groups > 0, f"it cannot have {groups} groups")
    require_equal(x.shape[-1], depth * groups, "the channels of the input and of the weights")
    require_equal(filters // groups * groups, filters, "the filters in whole groups and all the filters")
    for window, extent in zip(windows, w.shape):
        require_equal(window.size, extent, "the window's and the weights' sizes")

    def element(*i: Size) -> Expr:
        first = 0 if groups == 1 or filters == 0 else i[-1] // (filters // groups) * depth

        def term(*r: Size) -> Expr:
            return _times(over_window(x, windows, i[:-1], r[:-1], first + r[-1], 0), w[*r, i[-1]], dtype)

        return sum_over(w.shape[:-1], term)

    return compute(dtype, (x.shape[0], *(window.count for window in windows), filters), element)
