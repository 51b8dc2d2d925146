"""Reads a vector as a tensor with any strides."""

from tensmith.ir.expr.formula import Formula, Tensor, compute
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Size, minimum, product
from tensmith.ir.graph.node import op, require_at_most


@op
def strided(x: Tensor, *, shape: Shape, strides: Shape, offset: Size) -> Formula:
    """The strides are not negative."""
    some = product(minimum(extent, 1) for extent in shape)
    last = offset + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
    message = "it reads elements {} to {} of the {} that are known"
    for low, high in ((0, some * offset), (some * (last + 1), x.shape[0])):
        require_at_most(low, high, message, offset, last, x.shape[0])
    return compute(x.dtype, shape, lambda *i: x[offset + sum(n * stride for n, stride in zip(i, strides))])
