"""What the three ways of starting workers have in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from tensmith.collectives import AlgorithmCollection
from tensmith.distributed.links import Links

PYTHON_OPTIONS = ("-X", "faulthandler")  # a worker that crashes prints where it was


class Settings(NamedTuple):
    """What a worker is told as it starts."""

    algorithms: AlgorithmCollection | None  # None for threads, which share the controller's
    threads: int | None


class Launcher(ABC):
    """A session's workers, as the operating system sees them. `close` also ends a start that failed."""

    def __init__(self) -> None:
        self.links: list[Links] = []

    @abstractmethod
    def start(self, count: int) -> None:
        """Start the workers and fill `links`, in order of rank."""

    @abstractmethod
    def describe_exit(self, rank: int) -> str:
        """How a worker that has hung up ended, as in "was killed"."""

    @abstractmethod
    def join(self, deadline: float) -> None:
        """Give workers that have finished until then to exit by themselves."""

    @abstractmethod
    def close(self) -> None:
        """End whatever is still running, and free everything."""
