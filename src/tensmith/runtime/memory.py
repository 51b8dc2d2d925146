"""Follows the pointers that generated code takes and gives."""

from typing import Any

from numpy.typing import NDArray

from tensmith.base.os import ADDRESS_SPACE
from tensmith.runtime.abi import SLOT_BYTES

WORDS = ADDRESS_SPACE.cast("q")  # indexed by address over `SLOT_BYTES`
_FIRST_FIELDS = WORDS[object.__basicsize__ // SLOT_BYTES :]  # of Python's objects, after their headers
BYTES_FROM_ONE = ADDRESS_SPACE[1:]  # NumPy takes a buffer at address 0 for no buffer


def address_of(array: NDArray[Any]) -> int:
    """Read the field that `PyArray_DATA` reads, which NumPy's binary interface keeps in place.

    `array.ctypes.data` is several times slower, and ctypes' buffer protocol refuses read-only arrays.
    """
    return _FIRST_FIELDS[id(array) >> 3]
