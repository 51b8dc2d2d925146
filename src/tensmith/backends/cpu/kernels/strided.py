"""Loads every second, third or fourth element, or goes backward, with whole vectors and a shuffle."""

from tensmith.base.dtypes import boolean
from tensmith.ir.expr.scalar import Const, Expr, shuffle
from tensmith.ir.expr.size import Size
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import Lanes

SHUFFLED_STRIDES = (-1, 2, 3, 4)


def strided_load(array: Array, first: Size, stride: int, lanes: Lanes) -> Expr:
    """It touches nothing before the first active lane's element, or after the last one's."""
    width, mask = lanes.width, lanes.mask
    places = [lane * stride for lane in range(mask if isinstance(mask, int) and mask else width)]
    low, end = min(places), max(places) + 1
    if end - low < width:
        parts, starts = [array.load(first + low, width, end - low)], [low]
    else:
        starts = [min(start, end - width) for start in range(low, end, width)]
        parts = [array.load(first + start, width, _spread(mask, places, start, width)) for start in starts]
    count = 1 << (len(parts) - 1).bit_length()
    parts += parts[-1:] * (count - len(parts))
    while len(parts) > 2:
        parts = [shuffle(range(2 * a.lanes), a, b) for a, b in zip(parts[::2], parts[1::2])]
    picks = [(part := (place - low) // width) * width + place - starts[part] for place in places]
    return shuffle(picks + picks[-1:] * (width - len(picks)), *parts)


def _spread(mask: Expr | int | None, places: list[int], start: int, width: int) -> Expr | int | None:
    """The mask of the vector of memory at `start`."""
    if not isinstance(mask, Expr):
        return 0 if mask == 0 else None
    picks = [places.index(at) if at in places else width for at in range(start, start + width)]
    return shuffle(picks, mask, Const(False, boolean, width))
