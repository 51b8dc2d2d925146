"""A GPU loads a vector in one instruction only if it is aligned to its whole size."""

from collections.abc import Iterable

from tensmith.ir.expr.size import Size
from tensmith.ir.schedule.lanes import Lanes


def aligned_width(
    offsets: Iterable[Size], axis: Size, extent: Size, most: int, *, uniform: bool = True
) -> int:
    """The widest vector along `axis` that fills `extent`, and that each access takes whole and aligned.

    If `uniform`, an access may instead be the same in all lanes.
    """
    offsets, width = set(offsets), most

    def fits(offset: Size) -> bool:
        stride, first = Lanes.covering(axis, width).linear(offset) or (None, 0)
        return (uniform and stride == 0) or (stride == 1 and first % width == 0)

    while width > 1 and not (extent % width == 0 and all(map(fits, offsets))):
        width //= 2
    return width
