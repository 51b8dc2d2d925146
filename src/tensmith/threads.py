"""Controls for the thread pool that all of a process's models share."""

from collections.abc import Iterable

from tensmith.runtime.cpu.pool import POOL

__all__ = ["configure", "count", "reset", "shutdown"]


def configure(count: int | None, cpus: Iterable[int] | None = None) -> None:
    """Limit every model to `count` threads, the caller's included. `None` restores the default.

    With `cpus`, worker `i` (from 1) is pinned to `cpus[i % len(cpus)]`. That leaves the first for the thread
    that calls `run`, whose affinity is never changed.
    """
    POOL.configure(count, cpus)


def count() -> int:
    """The threads that a model uses unless it was given its own `threads`."""
    return POOL.count()


def reset() -> None:
    """Replace the workers with new ones, keeping their number and affinity."""
    POOL.stop(restart=True)


def shutdown() -> None:
    """Join the workers. A run that needs them starts them again."""
    POOL.stop()
