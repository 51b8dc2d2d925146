"""Sequences and optionals, which compiled code holds as three tensors, and callers as lists and None.

The tensors are whether the value is present, the elements of all its items end to end, and a table with a
row for each item: where its elements start, its rank, and its sizes. An optional tensor is a sequence of one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.base.errors import InputError
from tensmith.runtime.conversion import Converter
from tensmith.runtime.manifest import Port

MOST_AXES = 16
START, RANK, SIZES = range(3)  # the columns of the table
ROW = SIZES + MOST_AXES


class Container:
    """An input or an output that is not a plain tensor."""

    def __init__(self, entry: Port) -> None:
        self.name = entry.name
        self.is_optional, self._is_sequence = "optional" in entry.kind, "sequence" in entry.kind
        self._sizes = entry.item_sizes if isinstance(entry.item_sizes, Sequence) else None
        self._dtype = TENSOR_DTYPES[entry.dtype]

    def dense(self, value: object) -> tuple[NDArray[Any], ...]:
        if value is None and self.is_optional:
            items = []
        elif not self._is_sequence:
            items = [self._checked(self.name, value)]
        elif isinstance(value, list | tuple):
            items = [self._checked(f"{self.name}[{place}]", item) for place, item in enumerate(value)]
        else:
            raise InputError(f"input '{self.name}' must be a list of arrays, not a {type(value).__name__}")
        table, start = np.zeros((len(items), ROW), np.int64), 0
        for row, item in zip(table, items):
            row[: SIZES + item.ndim] = start, item.ndim, *item.shape
            start += item.size
        elements = np.concatenate([np.empty(0, self._dtype.numpy), *(item.ravel() for item in items)])
        return np.array(value is not None), elements, table.ravel()

    def unpack(self, parts: Sequence[NDArray[Any]]) -> list[NDArray[Any]] | NDArray[Any] | None:
        present, elements, table = parts
        if not present:
            return None
        rows = table.reshape(-1, ROW).tolist()
        places = ((row[START], row[SIZES : SIZES + row[RANK]]) for row in rows)
        items = [elements[start : start + math.prod(shape)].reshape(shape).copy() for start, shape in places]
        return items if self._is_sequence else items[0]

    def _checked(self, name: str, value: object) -> Any:
        array, sizes = Converter(name, self._dtype).dense(value), self._sizes
        if sizes is None and array.ndim > MOST_AXES:
            raise InputError(f"input '{name}' has {array.ndim} axes, and the limit is {MOST_AXES}")
        if sizes is not None and (
            array.ndim != len(sizes) or any(size not in (None, own) for size, own in zip(sizes, array.shape))
        ):
            wanted = ", ".join("?" if size is None else str(size) for size in sizes)
            raise InputError(f"input '{name}' has shape {array.shape}, but needs ({wanted})")
        return array
