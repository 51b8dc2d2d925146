"""What the tests of remote devices share."""

import socket
import sys
import textwrap
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tensmith.remote.arguments import split_address

TOKEN = "a token for the tests"


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


def python(code, *arguments):
    return [sys.executable, "-u", "-c", textwrap.dedent(code), *map(str, arguments)]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def folder_of(session):
    return Path(f"/proc/{session.pid}/cwd").resolve()


def raw(address):
    return socket.create_connection(split_address(address), 20)


def is_dropped(connection):
    """Read until the peer hangs up. If it never does, the socket's timeout fails the test."""
    with suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


def recorded(events, name, fail=None):
    """A resource that notes its comings and goings."""

    @contextmanager
    def resource():
        if fail == "acquire":
            raise OSError(f"{name} is unplugged")
        events.append(f"+{name}")
        yield
        events.append(f"-{name}")
        if fail == "release":
            raise OSError(f"{name} is stuck")

    return resource


class Wiretap:
    """A proxy that records what passes, and can cut or freeze its connections."""

    def __init__(self, address):
        self.heard, self.frozen = bytearray(), False
        self._target, self._sockets, self._threads = address, [], []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def cut(self):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self.cut()
        for thread in self._threads:
            thread.join()
        for each in (self._listener, *self._sockets):
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], raw(self._target)
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    self._threads.append(threading.Thread(target=self._copy, args=pair))
                    self._threads[-1].start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while piece := source.recv(1 << 16):
                self.heard += piece
                if not self.frozen:
                    sink.sendall(piece)
            if not self.frozen:
                sink.shutdown(socket.SHUT_WR)
