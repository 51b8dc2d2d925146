"""One client's hold on a server's device, from acquiring its resources to releasing them."""

import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from tensmith.base.errors import RemoteError
from tensmith.remote.errors import Disconnected, explain
from tensmith.remote.exit_stack import NamedExitStack
from tensmith.remote.handshake import HANDSHAKE_SECONDS, expect
from tensmith.remote.launcher import Child, Launcher
from tensmith.remote.link import Link
from tensmith.remote.listener import log
from tensmith.remote.served import Acquire
from tensmith.remote.wire import Fields, hang_up

START_SECONDS = 300


class Lease:
    def __init__(self, link: Link, client: str, time_limit: float) -> None:
        self.link, self.client, self._time_limit = link, client, time_limit
        self.secret = secrets.token_hex(16)  # ties the data connection to this lease
        self.since = time.monotonic()
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._attachable = False
        self._revoked: str | None = None
        self._child: Child | None = None

    def attach(self, connection: socket.socket) -> None:
        """Take the socket that the session's process will serve."""
        with self._lock:
            if not self._attachable:
                connection.close()
                raise RemoteError("the session has ended")
            self._connection, self._attachable = connection, False
        self.link.wake()

    def revoke(self, reason: str) -> None:
        self._revoked = reason
        self.link.wake()

    def check(self) -> None:
        if self._revoked:
            raise RemoteError(self._revoked)

    def run(self, resources: Mapping[str, Acquire], launcher: Launcher, root: Path, config: Fields) -> Fields:
        """Returns once everything is released, with the last message for the client."""
        stack, reason = NamedExitStack(), "the client closed it"
        try:
            # The users' resources are held here and not in the session's process, so a crash releases them.
            for name, acquire in resources.items():
                stack.enter(f"the resource {name!r}", acquire)
            make_folder = partial(tempfile.TemporaryDirectory, prefix="session-", dir=root)
            folder = stack.enter("the session's folder", make_folder)
            stack.callback("the connection", self._close_connection)
            self._attachable = True
            self.link.send(op="granted", secret=self.secret, time_limit=self._time_limit)
            if connection := self._await_connection():
                self._child = launcher.launch(config | {"folder": folder}, connection, self.link.wake)
                stack.callback("the session's process", self._child.stop)
                stack.callback("the connection", partial(hang_up, connection))
                self._supervise(self._child)
        except Disconnected as error:
            reason = f"the client lost its lease: {error}"
        except (RemoteError, OSError) as error:
            reason = explain(error)
        finally:
            failures = stack.close()
        output = self._child.output if self._child else ""
        failures[:0] = self._child.failures if self._child else []
        for failure in failures:
            log.error("%s", failure)
        log.info("the session of %s ended: %r", self.client, reason)
        return {"op": "ended", "reason": reason, "output": output, "failures": failures}

    def _await_connection(self) -> socket.socket | None:
        deadline = time.monotonic() + 2 * HANDSHAKE_SECONDS
        while self._connection is None:
            if self._client_closes(deadline, "the client did not open its data connection in time"):
                return None
        return self._connection

    def _supervise(self, child: Child) -> None:
        deadline, overdue = (
            time.monotonic() + START_SECONDS,
            f"the device took over {START_SECONDS} s to start",
        )
        while child.reason is None:
            if child.ready_at is not None:  # a slow start is no part of the client's time
                deadline = child.ready_at + self._time_limit
                overdue = f"it reached its time limit of {self._time_limit:g} s"
            if self._client_closes(deadline, overdue):
                return
        raise RemoteError(child.reason)

    def _client_closes(self, deadline: float, overdue: str) -> bool:
        """Wait for any event."""
        self.check()
        if (left := deadline - time.monotonic()) <= 0:
            raise RemoteError(overdue)
        if (message := self.link.receive(left)) is None:
            return False
        if cause := expect(message, "close").get("cause"):
            raise RemoteError(f"{cause!s:.500}")
        return True

    def _close_connection(self) -> None:
        with self._lock:
            self._attachable = False
            if self._connection:
                hang_up(self._connection)
                self._connection.close()
