"""Lets one lease at a time hold the device, in the order that they came."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensmith.base.errors import RemoteError
from tensmith.remote.errors import DeviceBusy
from tensmith.remote.lease import Lease

_CLOSING = "the server is shutting down"


class LeaseQueue:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[Lease] = []  # the first holds the device
        self._served: set[Lease] = set()
        self._closed = False

    @property
    def holder(self) -> Lease | None:
        with self._changed:
            return self._queue[0] if self._queue else None

    def holding(self) -> tuple[str | None, float]:
        """Who holds the device, and for how many seconds."""
        lease = self.holder
        return (lease.client, time.monotonic() - lease.since) if lease else (None, 0.0)

    @contextmanager
    def serving(self, lease: Lease) -> Iterator[None]:
        """`close` waits for this block, which lasts until the client has been told why its session ended."""
        with self._changed:
            self._served.add(lease)
        try:
            yield
        finally:
            with self._changed:
                self._served.remove(lease)
                self._changed.notify_all()

    def enter(self, lease: Lease, timeout: float) -> None:
        """Wait for the device. Call `leave` afterwards, even if this fails."""
        deadline = time.monotonic() + timeout
        with self._changed:
            if self._closed:
                raise RemoteError(_CLOSING)
            self._queue.append(lease)
        while (holder := self.holder) is not lease:
            assert holder is not None
            lease.check()
            if (left := deadline - time.monotonic()) <= 0:
                raise DeviceBusy(
                    f"the device is busy: timed out after {timeout:g} s, and {holder.client} holds it"
                )
            if lease.link.receive(left) is not None:
                raise RemoteError("the client gave up waiting")
        lease.check()
        lease.since = time.monotonic()

    def leave(self, lease: Lease) -> None:
        with self._changed:
            if lease in self._queue:
                self._queue.remove(lease)
            if self._queue:
                self._queue[0].link.wake()

    def close(self, seconds: float) -> None:
        """End every lease, and wait for their resources to be released."""
        with self._changed:
            self._closed = True
            for lease in self._queue:
                lease.revoke(_CLOSING)
            self._changed.wait_for(lambda: not self._served, seconds)
