"""Checks on the axes, sizes and shapes that operators are given."""

from numbers import Integral
from typing import Any

from tensmith.base.errors import ModelError
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Poly, Size
from tensmith.ir.graph.node import Node, require
from tensmith.ops.data_sizes import as_size
from tensmith.ops.movement import reshaped


def known(value: Any) -> Any:
    """NumPy's scalars and vectors arrive as constants. This gives them as Python's numbers and tuples."""
    if not (isinstance(value, Node) and value.is_constant and value.rank <= 1 and value.data is not None):
        return value
    return tuple(value.data.tolist()) if value.rank else value.data.item()


def integer(value: object, what: str) -> int:
    value = known(value)
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ModelError(f"{what} must be a Python integer, but is {value!r}")
    return int(value)


def axis_of(axis: object, rank: int) -> int:
    place = integer(axis, "an axis")
    require(-rank <= place < rank, f"axis {place} is out of range for rank {rank}")
    return place % rank


def along(x: Node, axis: object) -> tuple[Node, int]:
    """With no axis, the tensor is taken as flat."""
    return (reshaped(x, (x.size,)), 0) if axis is None else (x, axis_of(axis, x.rank))


def several(value: Any) -> tuple[Any, ...]:
    value = known(value)
    return value if isinstance(value, tuple) else (value,)


def axes_of(axes: object, rank: int) -> tuple[int, ...]:
    """None stands for all of them."""
    places = tuple(range(rank)) if axes is None else tuple(axis_of(axis, rank) for axis in several(axes))
    require(len(set(places)) == len(places), f"an axis is repeated in {axes}")
    return places


def size_of(value: object) -> Size:
    if isinstance(value, Poly):
        return value
    if isinstance(value, Node):
        return as_size(value)
    require(not isinstance(value, str), f"take the size {value!r} from a tensor, as in x.shape[0]")
    size = integer(value, "a size")
    require(abs(size) < 1 << 63, f"the size {size} is too large")
    return size


def shape_of(value: object) -> Shape:
    return tuple(map(size_of, several(value)))
