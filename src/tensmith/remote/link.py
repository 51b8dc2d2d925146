"""A control connection, whose own thread exchanges heartbeats whatever its owner is doing."""

import os
import queue
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tensmith.base.resources import Closeable
from tensmith.remote.errors import Disconnected, ProtocolError
from tensmith.remote.wire import CONTROL_LIMITS, Channel, Fields, Frame, encode, text_of

_BEATS_PER_TIMEOUT = 5
_MAX_UNREAD = 256
_FLUSH_SECONDS = 1.0


class Link(Closeable):
    """Takes over `channel`. Any thread may `send` and `wake`; one at a time may `receive`."""

    def __init__(self, channel: Channel, timeout: float) -> None:
        self.lost: str | None = None  # why it ended
        self.on_loss: Callable[[], object] = lambda: None
        self._channel, self._timeout = channel, timeout
        self._inbox: queue.SimpleQueue[Fields | None] = queue.SimpleQueue()
        self._outbox: deque[Frame] = deque()
        self._closing = False
        self._bell_lock = threading.RLock()  # keeps the descriptor from being rung after it is closed
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._thread = threading.Thread(target=self._run, name="tensmith-link", daemon=True)
        self._thread.start()

    def send(self, **fields: object) -> None:
        """Queue a message. A failure shows in `receive`."""
        self._outbox.append(encode(text_of(**fields), (), CONTROL_LIMITS))
        self._ring()

    def receive(self, seconds: float | None = None) -> Fields | None:
        """The next message, or None after `seconds` or a `wake`. Once none is left, a lost link raises."""
        if self.lost is not None and self._inbox.empty():
            raise Disconnected(self.lost)
        with suppress(queue.Empty):
            return self._inbox.get(timeout=None if seconds is None else max(seconds, 0))
        return None

    def wait(self, seconds: float | None = None) -> Fields:
        """The next message, which must come within `seconds`."""
        if threading.current_thread() is self._thread:  # a finaliser would wait for itself
            raise Disconnected("it was collected as garbage")
        deadline = None if seconds is None else time.monotonic() + seconds
        while (message := self.receive(deadline and deadline - time.monotonic())) is None:
            if deadline and time.monotonic() >= deadline:
                raise Disconnected(f"there was no answer in {seconds:g} s")
        return message

    def wake(self) -> None:
        self._inbox.put(None)

    def close(self) -> None:
        """Send what is queued, if the peer takes it promptly, and hang up."""
        self._closing = True
        self._ring()
        if threading.current_thread() is not self._thread:  # the garbage collector may run on any thread
            self._thread.join(_FLUSH_SECONDS)
            self._channel.shutdown()
            self._thread.join()

    def forget(self) -> None:
        """In a forked child: close this copy of the socket, or it would keep a killed parent's link open."""
        self.lost = "the process forked"
        self._channel.close()

    def _ring(self) -> None:
        with self._bell_lock:
            if self._wakeup >= 0:
                os.eventfd_write(self._wakeup, 1)

    def _run(self) -> None:
        reason = "the connection was closed"
        try:
            self._exchange()
        except (Disconnected, OSError) as error:
            reason = str(error)
        finally:
            with self._bell_lock:
                wakeup, self._wakeup = self._wakeup, -1
                os.close(wakeup)
            self._channel.shutdown()
            self._channel.close()
            self.lost = reason
            self.wake()
            self.on_loss()

    def _exchange(self) -> None:
        channel, poll = self._channel, select.poll()
        for source in (channel.socket.fileno(), self._wakeup):
            poll.register(source, select.POLLIN)
        interval = self._timeout / _BEATS_PER_TIMEOUT
        heard = spoke = time.monotonic()
        while True:
            pause = 0 if channel.buffered else min(spoke + interval, heard + self._timeout) - time.monotonic()
            ready = dict(poll.poll(1000 * max(pause, 0)))
            if ready.pop(self._wakeup, None):
                os.eventfd_read(self._wakeup)
            # Reading comes first, so that a process that was suspended still learns why it was dropped.
            if ready or channel.buffered:
                self._read()
                heard = time.monotonic()
            elif time.monotonic() - heard > self._timeout:
                reason = f"the connection went silent for {self._timeout:g} s"
                channel.allow(_FLUSH_SECONDS)
                channel.send(op="dropped", reason=reason)
                raise Disconnected(reason)
            closing = self._closing
            if time.monotonic() - spoke >= interval and not channel.buffered:
                self._outbox.append(encode(text_of(op="beat")))
            while self._outbox:
                channel.allow(self._timeout)
                channel.send_frame(self._outbox.popleft())
                spoke = time.monotonic()
            if closing:
                return

    def _read(self) -> None:
        self._channel.allow(self._timeout)
        message, _ = self._channel.receive()
        if message["op"] == "dropped":
            raise Disconnected(str(message.get("reason")))
        if self._inbox.qsize() >= _MAX_UNREAD:
            raise ProtocolError("too many messages came at once")
        if message["op"] != "beat":
            self._inbox.put(message)
