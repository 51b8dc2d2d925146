"""Hands out one store's pages, and finds those that already hold the start of a prompt.

Pages are not counted in and out. What no sequence's table names is found by a sweep when pages run short, so
a Ctrl-C at any point can lose none.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tensmith.llm.stores import Budget
from tensmith.runtime.pages import PAGE

_SWEEP_PAGES = 16  # that a sweep frees if it can, so that sweeps are rare


def prefix_after(prefix: bytes, ids: Sequence[int]) -> bytes:
    """Names a prefix by its last page and the prefix before that. A user cannot find two with one name."""
    return hashlib.blake2b(prefix + repr(list(ids)).encode(), digest_size=20).digest()


class _Content(NamedTuple):
    prefix: bytes  # of the pages before it
    ids: list[int]


class PagePool:
    """A page takes no memory until it is first used, and idle ones are reused once there are `most_idle`."""

    def __init__(self, budget: Budget, held: Callable[[], set[int]]) -> None:
        (self.store, self.capacity, self._most_idle), self._held = budget, held
        self._used = 0  # pages from here on have never been
        self._free: list[int] = []
        self._contents: OrderedDict[int, _Content] = OrderedDict()  # the least recently used first
        self._following: dict[bytes, set[int]] = {}  # by prefix. `_contents` has the last word

    def grow(self, table: list[int], tokens: int) -> bool:
        """Give `table`, which must count as held, room for `tokens`. If it cannot be, nothing is changed."""
        if len(self._free) < (missing := -(-tokens // PAGE) - len(table)):
            self._sweep(missing)
        if len(self._free) < missing:
            return False
        table += [self._free.pop() for _ in range(missing)]
        return True

    def note(self, page: int, prefix: bytes, ids: list[int]) -> None:
        """`page` now starts with what is kept of `ids`, which come after `prefix`."""
        self._contents[page] = _Content(prefix, ids)
        self._following.setdefault(prefix, set()).add(page)

    def forget(self, page: int) -> None:
        if content := self._contents.pop(page, None):
            self._following.get(content.prefix, set()).discard(page)
            if not self._following.get(content.prefix):
                self._following.pop(content.prefix, None)

    def touch(self, table: Sequence[int]) -> None:
        """A page is of no use without those before it, so they are kept longer."""
        for page in reversed(table):
            if page in self._contents:
                self._contents.move_to_end(page)

    def best_after(self, prefix: bytes, ids: list[int]) -> tuple[int, int]:
        """How many of `ids` some page after `prefix` starts with, and that page. A state has no others."""
        found = [(0, -1)]
        for page in self._following.get(prefix, ()):
            if (
                (content := self._contents.get(page))
                and content.prefix == prefix
                and content.ids[:1] == ids[:1]
            ):
                differences = (at for at, pair in enumerate(zip(content.ids, ids)) if pair[0] != pair[1])
                count = next(differences, min(len(content.ids), len(ids)))
                found += [(count, page)] if count == len(content.ids) or not self.store.is_state else []
        return max(found)

    def _sweep(self, missing: int) -> None:
        held = self._held()
        if self.capacity - len(held) < missing:
            return
        idle = [page for page in self._contents if page not in held]
        free = [page for page in range(self._used) if page not in held and page not in self._contents]
        short = max(missing, _SWEEP_PAGES) - len(free)
        surplus = min(max(short, 0), max(len(idle) - self._most_idle, 0))
        fresh = min(max(short - surplus, 0), self.capacity - self._used)
        for page in idle[: max(surplus, missing - len(free) - fresh)]:
            self.forget(page)
            free.append(page)
        self._used += fresh
        self._free = [*reversed(range(self._used - fresh, self._used)), *free]
