"""Keeps a server registered with its tracker, and the tracker told of who holds the device."""

import secrets
import threading
from collections.abc import Callable

from tensmith.base.errors import TensmithError
from tensmith.remote.errors import Disconnected
from tensmith.remote.handshake import dial, expect
from tensmith.remote.link import Link
from tensmith.remote.listener import log
from tensmith.remote.security import Credentials
from tensmith.remote.wire import field

RETRY_SECONDS = 0.5
_NOTE_SECONDS = 2.0


class Registration:
    """A tracker that is down is tried again and again. One that refuses the first attempt is an error."""

    def __init__(
        self,
        tracker: str,
        credentials: Credentials,
        describe: Callable[[str], dict[str, str]],
        holding: Callable[[], tuple[str | None, float]],
    ) -> None:
        """`describe` is given this machine's address, as the tracker sees it."""
        self._tracker, self._credentials = tracker, credentials
        self._describe, self._holding = describe, holding
        self._identity = secrets.token_hex(8)
        self._changed = threading.Condition()
        self._link: Link | None = None
        self._sent = self._noted = 0
        self._closing = threading.Event()
        self._complaint = ""
        try:
            self._connect()
        except Disconnected as error:
            self._complain(error)
        self._thread = threading.Thread(target=self._run, name="tensmith-registration", daemon=True)
        self._thread.start()
        self.publish()

    def publish(self) -> None:
        """Wait a moment for the tracker to note the holder, so that it agrees with what clients see."""
        with self._changed:
            serial = self._send_state()
            self._changed.wait_for(lambda: self._link is None or self._noted >= serial, _NOTE_SECONDS)

    def close(self) -> None:
        with self._changed:
            self._closing.set()
            if self._link:
                self._link.wake()
        self._thread.join()

    def _send_state(self) -> int:
        self._sent += 1
        if self._link:
            holder, seconds = self._holding()
            self._link.send(op="state", serial=self._sent, holder=holder, held_seconds=seconds)
        return self._sent

    def _connect(self) -> None:
        channel, heartbeat = dial(self._tracker, "tracker", self._credentials)
        description = self._describe(channel.socket.getsockname()[0])
        with self._changed:
            self._link = Link(channel, heartbeat)
            self._link.send(op="register", identity=self._identity, **description)
            self._send_state()
        self._complaint = ""
        log.info("registered with the tracker at %s", self._tracker)

    def _run(self) -> None:
        while True:
            try:
                if self._link:
                    self._follow(self._link)
                if self._closing.wait(RETRY_SECONDS):
                    return
                self._connect()
            except (TensmithError, OSError) as error:
                self._complain(error)

    def _follow(self, link: Link) -> None:
        try:
            while not self._closing.is_set():
                if message := link.receive():
                    with self._changed:
                        self._noted = field(expect(message, "noted"), "serial", int)
                        self._changed.notify_all()
        finally:
            with self._changed:
                self._link = None
                self._changed.notify_all()
            link.close()

    def _complain(self, error: Exception) -> None:
        if str(error) != self._complaint:
            self._complaint = str(error)
            log.warning("not registered with the tracker, and will keep trying: %s", error)
