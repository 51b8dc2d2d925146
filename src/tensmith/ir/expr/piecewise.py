"""Shortens a size whose minima and maxima matter only for small values of its one symbol."""

from functools import lru_cache

from tensmith.ir.expr.size import Operation, Size, Symbol, factors, leaves, lift, maximum, substitute

_SMALL = 32


@lru_cache(maxsize=1024)
def shortened(size: Size) -> Size:
    """An equal size. Clamps that are left in place multiply with each slice of a slice."""
    atom, *others = leaves(size) or (None,)
    if others or not isinstance(atom, Symbol) or not any(isinstance(a, Operation) for a in factors(size)):
        return size
    # Algebra settles the values from _SMALL up, and each of the rest is tried.
    eventual = substitute(substitute(size, {atom: lift(atom) + _SMALL}), {atom: lift(atom) - _SMALL})
    for candidate in (eventual, maximum(eventual, 0)):
        values = (*range(_SMALL), lift(atom) + _SMALL)
        if len(str(candidate)) < len(str(size)) and all(
            substitute(candidate - size, {atom: x}) == 0 for x in values
        ):
            return candidate
    return size
