"""Ownership of what the garbage collector must not be left to free: memory maps, threads and processes."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Self

# Single dictionary operations need no lock, which a finaliser or a fork could find held.
_live: dict[object, str] = {}


def live_resources() -> dict[str, int]:
    """How many of each kind of resource the library holds now. Kinds at zero are left out."""
    return dict(Counter(_live.copy().values()))


class Resource:
    """Counts as one of `kind` until it is closed, which calls `release` exactly once.

    A resource that is dropped while open is released too, with a `ResourceWarning` if it has a
    `description`. For that to work, `release` must not refer to whatever holds the resource.
    """

    def __init__(self, kind: str, release: Callable[[], object], description: str | None = None) -> None:
        self._token, self._release = object(), release
        self._finaliser = weakref.finalize(self, _abandon, self._token, release, description)
        self._finaliser.atexit = False  # a daemon thread may still be using it
        _live[self._token] = kind

    @property
    def closed(self) -> bool:
        return not self._finaliser.alive

    def close(self) -> None:
        try:
            if self._finaliser.detach():
                self._release()
        finally:
            _live.pop(self._token, None)

    def forget(self) -> None:
        """Stop counting it and never release it: for a thread or a process that a forked child lacks."""
        if self._finaliser.detach():
            del _live[self._token]


class Closeable:
    """A base for what a `with` block closes."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def close_all(steps: Iterable[Callable[[], object]]) -> None:
    """Take every step in order, even if one fails."""
    with ExitStack() as stack:
        for step in reversed(list(steps)):
            stack.callback(step)


def _abandon(token: object, release: Callable[[], object], description: str | None) -> None:
    _live.pop(token, None)
    release()
    if description is not None:
        warnings.warn(f"{description} was never closed", ResourceWarning, stacklevel=1)
