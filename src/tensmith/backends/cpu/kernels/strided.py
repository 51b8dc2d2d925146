"""Loads with a short stride, or backward, which take whole vectors and a shuffle in place of a gather."""

from tensmith.base.dtypes import boolean
from tensmith.ir.expr.scalar import Const, Expr, equal, shuffle
from tensmith.ir.expr.size import Size, at_most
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
    picks = [(part := (place - low) // width) * width + place - starts[part] for place in places]
    return picked(picks + picks[-1:] * (width - len(picks)), parts)


def picked(positions: list[int], vectors: list[Expr]) -> Expr:
    """Like `shuffle`, from any number of vectors."""
    vectors = vectors + vectors[-1:] * ((1 << (len(vectors) - 1).bit_length()) - len(vectors))
    while len(vectors) > 2:
        vectors = [shuffle(range(2 * a.lanes), a, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return shuffle(positions, *vectors)


def load_or_broadcast(array: Array, first: Size, stride: Size, lanes: Lanes) -> Expr:
    """For a stride that only the call shows to be 1 or 0, as along an axis that might be broadcast."""
    b = array.builder
    value = b.cell(Const(0, array.dtype, lanes.width), "loaded")
    with b.if_(equal(stride, 1)):
        value.value = array.load(first, lanes.width, lanes.mask)
    with b.else_():
        value.value = array[first]
    return value.value


def is_zero_or_one(stride: "Size | None") -> bool:
    return stride is not None and at_most(0, stride) and at_most(stride, 1)


def _spread(mask: Expr | int | None, places: list[int], start: int, width: int) -> Expr | int | None:
    """The mask of the vector of memory at `start`."""
    if not isinstance(mask, Expr):
        return 0 if mask == 0 else None
    picks = [places.index(at) if at in places else width for at in range(start, start + width)]
    return shuffle(picks, mask, Const(False, boolean, width))
