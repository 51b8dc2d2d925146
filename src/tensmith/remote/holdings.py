"""Resources that are released in reverse order, each one whatever became of the others."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from tensmith.base.errors import RemoteError
from tensmith.remote.errors import explain

T = TypeVar("T")


class Holdings:
    def __init__(self) -> None:
        self._held: list[tuple[str, Callable[[], object]]] = []

    def acquire(self, name: str, acquire: Callable[[], AbstractContextManager[T]]) -> T:
        try:
            manager = acquire()
            value = manager.__enter__()
        except (Exception, SystemExit) as error:
            raise RemoteError(f"cannot acquire {name}: {explain(error)}") from error
        # It is never shown an exception, so a generator with no `finally` still runs to its end.
        self.hold(name, lambda: manager.__exit__(None, None, None))
        return value

    def hold(self, name: str, release: Callable[[], object]) -> None:
        self._held.append((name, release))

    def release(self) -> list[str]:
        """Gives a sentence for each step that failed."""
        failures = []
        while self._held:
            name, release = self._held.pop()
            try:
                release()
            except (Exception, SystemExit) as error:
                failures.append(f"releasing {name} failed: {explain(error)}")
        return failures
