"""An exit stack that names each step that fails, where `contextlib`'s would raise only the last error."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from tensmith.base.errors import RemoteError
from tensmith.remote.errors import explain

T = TypeVar("T")


class NamedExitStack:
    def __init__(self) -> None:
        self._callbacks: list[tuple[str, Callable[[], object]]] = []

    def enter(self, name: str, acquire: Callable[[], AbstractContextManager[T]]) -> T:
        try:
            manager = acquire()
            value = manager.__enter__()
        except (Exception, SystemExit) as error:
            raise RemoteError(f"cannot acquire {name}: {explain(error)}") from error
        # It is never shown an exception, so a generator with no `finally` still runs to its end.
        self.callback(name, lambda: manager.__exit__(None, None, None))
        return value

    def callback(self, name: str, release: Callable[[], object]) -> None:
        self._callbacks.append((name, release))

    def close(self) -> list[str]:
        """Gives a sentence for each step that failed."""
        failures = []
        while self._callbacks:
            name, release = self._callbacks.pop()
            try:
                release()
            except (Exception, SystemExit) as error:
                failures.append(f"releasing {name} failed: {explain(error)}")
        return failures
