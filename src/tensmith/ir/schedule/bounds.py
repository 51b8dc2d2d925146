"""Interval arithmetic over the size algebra: which values an index takes while some of its variables vary."""

from collections.abc import Callable
from typing import TypeAlias

from tensmith.ir.expr.size import (
    OPERATORS,
    Atom,
    Operation,
    Size,
    Variable,
    at_most,
    leaves,
    lift,
    product,
    terms,
)

Interval: TypeAlias = tuple[Size, Size]  # the lowest and the highest value
Varies: TypeAlias = Callable[[Atom], bool]


def is_variable(atom: Atom) -> bool:
    """As a `Varies`, this leaves only the sizes that are fixed for a whole call."""
    return isinstance(atom, Variable)


def interval(size: Size, varies: Varies) -> Interval | None:
    """Bounds that are free of the variables that vary, if any can be found. They need not be reached."""
    low: Size = 0
    high: Size = 0
    for monomial, coefficient in terms(size):
        moving = [atom for atom in monomial if any(map(varies, leaves(lift(atom))))]
        scale = coefficient * product(lift(atom) for atom in monomial if atom not in moving)
        ends = [found for atom in moving if (found := _atom_interval(atom, varies))]
        if len(ends) < len(moving) or (len(ends) > 1 and not all(at_most(0, end[0]) for end in ends)):
            return None
        least, most = (scale * product(end[side] for end in ends) for side in (0, 1))
        if ends and not at_most(0, scale):
            if not at_most(scale, 0):
                return None
            least, most = most, least
        low, high = low + least, high + most
    return low, high


def _atom_interval(atom: Atom, varies: Varies) -> Interval | None:
    if isinstance(atom, Variable):
        if atom.low is None or atom.high is None:
            return None
        first, last = interval(atom.low, varies), interval(atom.high - 1, varies)
        return first and last and (first[0], last[1])
    assert isinstance(atom, Operation)
    left, right = interval(atom.left, varies), interval(atom.right, varies)
    if atom.operator == "%":
        return right and (0, right[1] - 1)
    if left is None or right is None or (atom.operator == "//" and right[0] != right[1]):
        return None
    apply = OPERATORS[atom.operator]
    return apply(left[0], right[0]), apply(left[1], right[1])
