"""Turns callers' strings and maps into the tensors that compiled code takes, and its results back."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import setitem
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import InputError
from tensmith.runtime.manifest import TextPort
from tensmith.runtime.text.table import StringTable

_FEW_ROWS = 4  # up to which it is quicker to build maps a row at a time


def encode_strings(name: str, value: Any, table: StringTable) -> NDArray[np.int64]:
    try:
        array = value if isinstance(value, np.ndarray) else np.asarray(value, object)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input '{name}' cannot be read as an array: {error}") from None
    if array.dtype.kind not in "OSTU" and array.size:
        raise InputError(f"input '{name}' must be an array of strings, not dtype {array.dtype}")
    items = array.ravel().tolist()
    try:
        return table.encode(items).reshape(array.shape)
    except UnicodeDecodeError as error:
        raise InputError(f"input '{name}' holds bytes that are not UTF-8: {error}") from None
    except TypeError:
        place = next(place for place, item in enumerate(items) if not isinstance(item, str | bytes))
        index = [*map(int, np.unravel_index(place, array.shape))]
        found = type(items[place]).__name__
        raise InputError(f"input '{name}' must hold strings, but has a {found} at {index}") from None


def encode_items(name: str, value: object, table: StringTable) -> object:
    """A sequence of string tensors. What is not one is left for `Container` to explain."""
    if not isinstance(value, list | tuple):
        return value
    return [encode_strings(f"{name}[{place}]", item, table) for place, item in enumerate(value)]


def encode_map(name: str, port: TextPort, value: object, table: StringTable) -> tuple[NDArray[Any], object]:
    """Its keys and its values. Integer keys are in ascending order."""
    if not isinstance(value, Mapping):
        raise InputError(f"input '{name}' must be a dict, not a {type(value).__name__}")
    wanted = (str, bytes) if port.keys == "string" else (int, np.integer)
    for key in value:
        if not isinstance(key, wanted):
            raise InputError(f"input '{name}' must have {port.keys} keys, but has {key!r}")
    keys = list(value) if port.keys == "string" else sorted(value)
    values = [value[key] for key in keys]
    try:
        ids = encode_strings(name, keys, table) if port.keys == "string" else np.array(keys, np.int64)
    except OverflowError:
        raise InputError(f"input '{name}' has a key that does not fit int64") from None
    return ids, encode_strings(name, values, table) if port.strings else values


def decode(value: Any, table: StringTable) -> Any:
    """A string tensor, a sequence of them, or an empty optional."""
    if isinstance(value, list):
        return [*map(table.decode, value)]
    return None if value is None else table.decode(value)


class Zipper:
    """Makes a dict of each row of a matrix."""

    def __init__(self, labels: Sequence[int | str]) -> None:
        self._labels, self._blank = labels, dict.fromkeys(labels)

    def __call__(self, matrix: NDArray[Any]) -> list[dict[int | str, Any]]:
        labels = self._labels
        if len(matrix) <= _FEW_ROWS:
            return [dict(zip(labels, row)) for row in matrix.tolist()]
        # A copy needs no hashing or growing, and no bytecode runs for a row.
        maps = [*map(dict.copy, repeat(self._blank, len(matrix)))]
        for label, column in zip(labels, matrix.T.tolist()):
            deque(map(setitem, maps, repeat(label), column), 0)
        return maps
