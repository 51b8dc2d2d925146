"""Spares a compilation most of the cycle collector's passes, which find little among its many objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS_BETWEEN_PASSES = 2_000_000


@contextmanager
def rare_collections() -> Iterator[None]:
    """Of several threads, the first to come sets the threshold and puts it back."""
    first = gc.get_threshold()[0]
    if not 0 < first < _ALLOCATIONS_BETWEEN_PASSES:
        yield
        return
    try:
        gc.set_threshold(_ALLOCATIONS_BETWEEN_PASSES)
        yield
    finally:
        if gc.get_threshold()[0] == _ALLOCATIONS_BETWEEN_PASSES:  # unless the program has chosen another
            gc.set_threshold(first)
