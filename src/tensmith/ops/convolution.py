"""Transposed and deformable convolution, built on the plain products."""

from tensmith.ir.expr.formula import Formula, Tensor, all_of, compute, sum_over, when
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.scalar import Expr, equal, in_range, less
from tensmith.ir.expr.size import Size, ceil_div, product
from tensmith.ir.graph.node import Node, op, require
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import add, mul
from tensmith.ops.interpolation import sample, taps_around
from tensmith.ops.movement import along, flip, reshaped, sliced, transpose
from tensmith.ops.products import conv, matmul
from tensmith.ops.windows import Window


@op
def overlap_add(patches: Tensor, *, windows: tuple[Window, ...], space: Shape) -> Formula:
    """Sum `[batch, *steps, *taps, channels]` into the image of `space` that the windows move over."""

    def element(*i: Size) -> Expr:
        def term(*r: Size) -> Expr:
            steps, taps, conditions = [], [], []
            for window, position, turn in zip(windows, i[1:], r):
                padded, stride = position + window.before, window.stride
                if window.dilation == 1:  # only every stride'th tap lands here
                    tap, step = padded % stride + turn * stride, padded // stride - turn
                    conditions.append(less(tap, window.size))
                else:
                    tap, start = turn, padded - turn * window.dilation
                    step = start // stride
                    conditions.append(equal(start % stride, 0))
                conditions.append(in_range(step, window.count))
                steps.append(step)
                taps.append(tap)
            return when(all_of(conditions), patches[i[0], *steps, *taps, i[-1]], 0)

        return sum_over([ceil_div(w.size, w.stride) if w.dilation == 1 else w.size for w in windows], term)

    return compute(patches.dtype, (patches.shape[0], *space, patches.shape[-1]), element)


def conv_transpose(x: Node, w: Node, windows: tuple[Window, ...], space: Shape, groups: int) -> Node:
    """Spread `[batch, *steps, channels]` over `space`, by `w` of `[channels, filters / groups, *window]`."""
    require(groups > 0 and x.rank == w.rank, f"{x} and the weights {w} cannot be in {groups} groups")
    rank, depth, (_, filters, *taps) = len(windows), x.shape[-1] // groups, w.shape
    w = reshaped(reshaped(w, (x.shape[-1], filters, *taps)), (groups, depth, filters, *taps))
    if all(v.stride == 1 or (v.dilation == 1 and v.size % v.stride == 0) for v in windows):
        return _by_phases(x, w, windows, space)
    # One product gives every pixel's patch, with none of the zeros that a stride would put between pixels.
    columns = transpose(w, order=(1, 0, *range(3, rank + 3), 2))
    columns = reshaped(columns, (*(1,) * rank, depth, groups * product(taps) * filters))
    patches = conv(x, columns, windows=tuple(Window(1, extent) for extent in x.shape[1:-1]), groups=groups)
    if groups > 1:
        patches = reshaped(patches, (product(x.shape[:-1]), groups, product(taps), filters))
        patches = transpose(patches, order=(0, 2, 1, 3))
    return overlap_add(
        reshaped(patches, (*x.shape[:-1], *taps, groups * filters)), windows=windows, space=space
    )


def _by_phases(x: Node, w: Node, windows: tuple[Window, ...], space: Shape) -> Node:
    """Each position within a stride has its own taps, so one convolution gives them all as extra filters."""
    rank, (groups, depth, filters) = len(windows), w.shape[:3]
    assert isinstance(groups, int)
    plain, strides = [], [window.stride for window in windows]
    for v, extent in zip(windows, space):
        taps, count = v.size // v.stride, ceil_div(v.before % v.stride + extent, v.stride)
        plain.append(Window(taps, count, 1, v.dilation, (taps - 1) * v.dilation - v.before // v.stride))
    w = reshaped(w, (groups, depth, filters, *(n for v, s in zip(plain, strides) for n in (v.size, s))))
    w = flip(transpose(w, order=(*range(3, w.rank, 2), 1, 0, *range(4, w.rank, 2), 2)), range(rank))
    y = conv(
        x,
        reshaped(w, (*w.shape[: rank + 1], product(w.shape[rank + 1 :]))),
        windows=tuple(plain),
        groups=groups,
    )
    y = reshaped(y, (*y.shape[:-1], groups, *strides, filters))
    pairs = (axis for step in range(1, rank + 1) for axis in (step, step + rank + 1))
    y = transpose(y, order=(0, *pairs, rank + 1, y.rank - 1))
    y = reshaped(y, (x.shape[0], *(v.count * s for v, s in zip(plain, strides)), groups * filters))
    for axis, (v, extent) in enumerate(zip(windows, space), 1):
        y = sliced(y, axis, v.before % v.stride, extent)
    return y


def deform_conv(
    x: Node, w: Node, offsets: Node, mask: Node | None, windows: tuple[Window, ...], groups: int, fields: int
) -> Node:
    """Channels-first. Each of `fields` groups of channels has its own offset and mask for each tap."""
    require(groups > 0 and fields > 0, "its groups must be positive")
    (batch, channels, *space), rank, dtype = x.shape, len(windows), x.dtype
    taps, steps = [window.size for window in windows], [window.count for window in windows]
    points = product(taps) * product(steps)
    offsets = reshaped(offsets, (batch, fields * product(taps) * rank, *steps))
    offsets, around = reshaped(offsets, (batch * fields, *taps, rank, *steps)), []
    for axis, window in enumerate(windows):
        position = reshaped(sliced(offsets, rank + 1, axis, 1), (batch * fields, *taps, *steps))
        tap = mul(iota(count=window.size, dtype=dtype), scalar(window.dilation, dtype))
        step = add(
            mul(iota(count=window.count, dtype=dtype), scalar(window.stride, dtype)),
            scalar(-window.before, dtype),
        )
        regular = add(along(tap, axis, 2 * rank), along(step, axis, rank))
        around.append(taps_around(reshaped(add(position, regular), (batch * fields, points)), None))
    patches = sample(reshaped(x, (batch * fields, channels // fields, *space)), around)
    if mask is not None:
        patches = mul(patches, reshaped(mask, (batch * fields, 1, points)))
    patches = reshaped(patches, (batch, groups, channels // groups * product(taps), product(steps)))
    filters = reshaped(w, (groups, w.shape[0] // groups, patches.shape[2]))
    return reshaped(matmul(filters, patches), (batch, w.shape[0], *steps))
