"""Where back ends find the code of kernels that earlier compilations made, and leave theirs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class KernelStore:
    """Keeps nothing. A key is a SHA-256, in hex, of all but the compiler itself that decides the code."""

    def get(self, key: str) -> bytes | None:
        return None

    def put(self, key: str, code: bytes) -> None:
        pass


_current: ContextVar[KernelStore | None] = ContextVar("kernel store", default=None)


def current_store() -> KernelStore:
    return _current.get() or KernelStore()


@contextmanager
def using_store(store: KernelStore) -> Iterator[None]:
    token = _current.set(store)
    try:
        yield
    finally:
        _current.reset(token)
