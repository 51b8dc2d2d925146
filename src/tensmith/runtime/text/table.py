"""The strings of one run. Compiled code holds each as an int64 id, and equal strings have equal ids."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def object_array(items: Iterable[object], count: int) -> NDArray[Any]:
    """`np.array` would go through a dtype that drops trailing NULs, or look inside the items."""
    return np.fromiter(items, object, count)


class Constants:
    """The strings that a model holds, which take the first ids in each run."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings = object_array(strings, len(strings))
        self.ids = {string: number for number, string in enumerate(strings)}


class StringTable(dict[object, int]):
    """Maps the strings that the run has met to their ids. Looking one up gives it an id if it has none."""

    def __init__(self, constants: Constants) -> None:
        self._constants, self._first = constants, len(constants.strings)
        self._added: list[str] = []
        self.pending: tuple[NDArray[Any], ...] = ()  # results that wait for the VM to make room for them

    def __missing__(self, string: object) -> int:
        if isinstance(string, bytes):
            return self[string.decode()]
        if not isinstance(string, str):
            raise TypeError(string)
        if (number := self._constants.ids.get(string)) is None:
            number = self._first + len(self._added)
            self._added.append(str.__str__(string))  # a plain copy of a subclass, such as NumPy's
        self[string] = number
        return number

    def encode(self, strings: Sequence[object]) -> NDArray[np.int64]:
        """Raises `TypeError` or `UnicodeDecodeError` for an item that is not a string."""
        return np.fromiter(map(self.__getitem__, strings), np.int64, len(strings))

    def decode(self, ids: NDArray[Any]) -> NDArray[Any]:
        flat, first, added = ids.ravel(), self._first, self._added
        strings = self._constants.strings.take(flat, mode="clip")
        if added and (places := np.flatnonzero(flat >= first)).size:
            strings[places] = object_array(
                map(added.__getitem__, (flat[places] - first).tolist()), len(places)
            )
        return strings.reshape(ids.shape)
