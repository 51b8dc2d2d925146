"""What the three ways of starting workers have in common."""

import os
import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

from tensmith.base.errors import UnsupportedError
from tensmith.collectives import AlgorithmCollection
from tensmith.distributed.links import Links

# Not `multiprocessing`, which would import the user's script again.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "sys.stdout and sys.stdout.reconfigure(line_buffering=True); from {} import main; main({})"
)


class Settings(NamedTuple):
    """What a worker is told as it starts."""

    algorithms: AlgorithmCollection | None  # None for threads, which share the controller's
    threads: int | None


class Crew(ABC):
    """A session's workers, as the operating system sees them. `close` also ends a start that failed."""

    def __init__(self) -> None:
        self.links: list[Links] = []

    @abstractmethod
    def start(self, count: int) -> None:
        """Start the workers and fill `links`, in order of rank."""

    @abstractmethod
    def fate(self, rank: int) -> str:
        """How a worker that has hung up ended, as in "was killed"."""

    @abstractmethod
    def join(self, deadline: float) -> None:
        """Give workers that have finished until then to exit by themselves."""

    @abstractmethod
    def close(self) -> None:
        """End whatever is still running, and free everything."""


def search_path() -> list[str]:
    """`sys.path`, for any current folder. An entry that is no file may be an import hook's, and stays."""
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    return [os.path.abspath(entry) if os.path.exists(entry or ".") else entry for entry in entries]


def python_command(module: str, *arguments: int) -> list[str]:
    """A command that calls `module.main(*arguments)` in a new interpreter with this one's `sys.path`."""
    if not sys.executable:
        raise UnsupportedError("cannot start workers, as sys.executable does not name an interpreter")
    code = _BOOTSTRAP.format(module, ", ".join(map(str, arguments)))
    return [sys.executable, "-P", "-X", "faulthandler", "-c", code, *search_path()]
