"""NumPy's broadcasting rule, on sizes that may be symbolic."""

from collections.abc import Sequence
from functools import reduce

from tensmith.ir.expr.index import Index, Shape
from tensmith.ir.expr.size import Operation, Poly, Size, at_most, factors, lift, maximum, minimum
from tensmith.ir.graph.node import require_at_most, require_equal


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(reduce(_broadcast_sizes, sizes) for sizes in zip(*padded))


def broadcast_index(index: Sequence[Size], result: Shape, operand: Shape) -> Index:
    """Where an operand is read for the result's element at `index`."""
    skip = len(result) - len(operand)
    return tuple(map(_position, index[skip:], result[skip:], operand))


def _position(position: Size, result: Size, own: Size) -> Size:
    if own == 1:
        return 0
    return position if _must_match(own, result) else position * minimum(maximum(own - 1, 0), 1)


def _broadcast_sizes(a: Size, b: Size) -> Size:
    if a == 1 or b == 1:
        return a if b == 1 else b
    if b == minimum(a, 1) or a == minimum(b, 1):  # such as x[-1:] beside x
        return a if b == minimum(a, 1) else b
    if _must_match(a, b) and _must_match(b, a):
        require_equal(a, b, "sizes that are broadcast together")
        return min(a, b, key=lambda size: (isinstance(size, Poly), len(str(size)), str(size)))
    if _must_match(a, b) or _must_match(b, a):
        result = a if _must_match(a, b) else b
    else:
        result = _common(_members(a) | _members(b))
    for size in (a, b):
        if not _must_match(size, result):
            mismatch = minimum(maximum(size - result, result - size), maximum(size - 1, 1 - size))
            require_at_most(mismatch, 0, "sizes {} and {} cannot be broadcast together", a, b)
    return result


def _common(sizes: set[Size]) -> Size:
    """The broadcast of sizes of which any might be 1."""
    ordered = sorted(sizes, key=str)
    return reduce(maximum, ordered) * minimum(reduce(minimum, ordered), 1)


def _members(size: Size) -> set[Size]:
    """The sizes that `size` is the broadcast of. Otherwise it would double in length at each operator."""
    for atom in factors(size):
        found: set[Size] = set()
        pending: list[Size] = [lift(atom)]
        for part in pending:
            if isinstance(part, Poly) and isinstance(part.atom, Operation) and part.atom.operator == "max":
                pending += part.atom.left, part.atom.right
            else:
                found.add(part)
        if len(found) > 1 and _common(found) == size:
            return found
    return {size}


def _must_match(size: Size, other: Size) -> bool:
    """Whether `size` can never be stretched to `other`: it is not 1, or is 1 only when `other` is."""
    if size == other or size == 0 or at_most(2, size):
        return True
    # A slice of a table, such as positions[:length], has the size min(length, limit).
    return _uncapped(size) == _uncapped(other)


def _uncapped(size: Size) -> Size:
    while isinstance(size, Poly) and isinstance(size.atom, Operation) and size.atom.operator == "min":
        if not at_most(2, size.atom.right):
            break
        size = size.atom.left
    return size
