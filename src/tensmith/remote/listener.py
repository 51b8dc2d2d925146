"""Accepts connections, and hands those that prove the token to a handler, each on its own thread."""

import errno
import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from tensmith.base.errors import InputError, RemoteError, TensmithError
from tensmith.base.numbers import checked_count
from tensmith.remote import arguments
from tensmith.remote.errors import Disconnected, error_fields
from tensmith.remote.handshake import admit
from tensmith.remote.security import Credentials
from tensmith.remote.wire import STRANGER_LIMITS, Channel, Fields, hang_up

MAX_STRANGERS = 128
MAX_CONNECTIONS = 1024
_JOIN_SECONDS = 10.0

log = logging.getLogger("tensmith.remote")


class Listener:
    """Binds at once, but accepts nothing before `start`."""

    def __init__(self, role: str, host: str, port: int, credentials: Credentials, heartbeat: float) -> None:
        self._role, self._credentials, self._heartbeat = role, credentials, heartbeat
        self._context = credentials.listening_context()
        self._lock = threading.Lock()
        self._threads: dict[Channel, threading.Thread] = {}
        self._strangers: dict[Channel, None] = {}  # oldest first
        self._closing = False
        self._acceptor: threading.Thread | None = None
        self._socket = self._bind(host, checked_count(port, "port", 0, 65535))
        bound, self.port = self._socket.getsockname()[:2]
        self.everywhere = ipaddress.ip_address(bound).is_unspecified
        # A name is kept as it was given, since that is what a certificate names.
        self.address = arguments.join_address(socket.gethostname() if self.everywhere else host, self.port)

    def start(self, handle: Callable[[Channel, Fields], None]) -> None:
        """`handle` gets each connection with its first message."""
        self._acceptor = threading.Thread(
            target=self._accept, args=(handle,), name=f"tensmith-{self._role}", daemon=True
        )
        self._acceptor.start()

    def close(self) -> None:
        self._closing = True
        hang_up(self._socket)
        if self._acceptor:
            self._acceptor.join()
        self._socket.close()
        with self._lock:
            threads = dict(self._threads)
        for channel in threads:
            channel.shutdown()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in threads.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _bind(self, host: str, port: int) -> socket.socket:
        try:
            family, *_, address = socket.getaddrinfo(
                arguments.checked_label("host", host), port, type=socket.SOCK_STREAM
            )[0]
            if not (self._context or self._credentials.insecure or arguments.is_loopback(str(address[0]))):
                raise InputError(
                    f"{host} is not loopback, so the {self._role} needs TLS: give it a certificate, "
                    f"or waive that with insecure=True or --insecure"
                )
            return socket.create_server(address, family=family, backlog=MAX_STRANGERS)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise RemoteError(f"cannot listen on {arguments.join_address(host, port)}: {reason}") from None

    def _accept(self, handle: Callable[[Channel, Fields], None]) -> None:
        while not self._closing:
            try:
                connection, peer = self._socket.accept()
            except OSError as error:
                if error.errno != errno.EINVAL:  # which is how `close` wakes this thread
                    time.sleep(0.05)  # out of descriptors, until some connection ends
                continue
            channel = Channel(connection, STRANGER_LIMITS)
            thread = threading.Thread(
                target=self._serve, args=(channel, peer[0], handle), name="tensmith-connection", daemon=True
            )
            with self._lock:
                # Refusing the newest instead would let idle strangers lock everyone out.
                if len(self._strangers) >= MAX_STRANGERS:
                    oldest = next(iter(self._strangers))
                    del self._strangers[oldest]
                    oldest.shutdown()
                self._strangers[channel], self._threads[channel] = None, thread
            try:
                thread.start()
            except RuntimeError:  # out of threads
                self._forget(channel)

    def _serve(self, channel: Channel, peer: str, handle: Callable[[Channel, Fields], None]) -> None:
        try:
            admit(channel, self._role, self._credentials, self._context, self._heartbeat)
            with self._lock:
                self._strangers.pop(channel, None)
                crowded = len(self._threads) - len(self._strangers) > MAX_CONNECTIONS
            first, _ = channel.receive()
            try:
                if crowded:
                    raise RemoteError(f"the {self._role} already has {MAX_CONNECTIONS} connections")
                handle(channel, first)
            except TensmithError as error:
                with suppress(Disconnected):
                    channel.send(**error_fields(error))
                raise
        except (TensmithError, OSError) as error:
            ordinary = type(error) is Disconnected or self._closing
            log.log(logging.DEBUG if ordinary else logging.WARNING, "dropped %s: %r", peer, str(error))
        except Exception:
            log.exception("serving %s failed", peer)
        finally:
            self._forget(channel)

    def _forget(self, channel: Channel) -> None:
        channel.close()
        with self._lock:
            self._strangers.pop(channel, None)
            del self._threads[channel]
