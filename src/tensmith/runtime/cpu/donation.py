"""Decides which of the arrays that were donated a run may really overwrite."""

from collections.abc import Sequence
from operator import add, attrgetter, le
from typing import Any

from numpy.typing import NDArray

_BYTES = attrgetter("nbytes")


def unwritable(donated: Sequence[int], arrays: Sequence[NDArray[Any]], starts: list[int]) -> set[int]:
    """Positions that include each donated array that is read-only, or shares memory with another.

    `arrays` are all of a run's inputs, which are dense, and `starts` are their addresses.
    """
    return overlapping(arrays, starts).union(
        [place for place in donated if not arrays[place].flags.writeable]
    )


def overlapping(arrays: Sequence[Any], starts: list[int]) -> set[int]:
    found: set[int] = set()
    ends = [*map(add, starts, map(_BYTES, arrays))]
    if all(map(le, sorted(ends), sorted(starts)[1:])):
        return found
    furthest, reach = 0, 0
    for place in sorted(range(len(arrays)), key=starts.__getitem__):
        if starts[place] < min(reach, ends[place]):
            found.update((place, furthest))
        if ends[place] > reach:
            furthest, reach = place, ends[place]
    return found
