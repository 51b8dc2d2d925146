"""The server's hold on the launcher, and on the process of the current session."""

import json
import os
import select
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from tensmith.base.os.processes import Process, describe_exit, kill_group, python_command, start_child
from tensmith.remote.security import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE
from tensmith.remote.wire import Fields, hang_up

MESSAGE_BYTES = 1 << 16
LAST_OUTPUT_BYTES = 4096
READY = b"ready\n"
_MAIN = "tensmith.remote.launcher_main"


class Launcher:
    def __init__(self, root: Path) -> None:
        self._root = root
        hidden = (TOKEN_VARIABLE, TOKEN_FILE_VARIABLE)
        self._environment = {name: value for name, value in os.environ.items() if name not in hidden}
        self._environment["OPENBLAS_NUM_THREADS"] = "1"  # a process that forks must have no other threads
        self._start()

    def launch(self, config: Fields, connection: socket.socket, notify: Callable[[], object]) -> "Child":
        if self._process.poll() is not None:
            self.close()
            self._start()
        with ExitStack() as ours, ExitStack() as theirs:
            output, report = (_pipe(ours, theirs) for _ in range(2))
            socket.send_fds(
                self._socket, [json.dumps(config).encode()], [connection.fileno(), output[1], report[1]]
            )
            child = Child(self._process, self._socket, output[0], report[0], notify)
            ours.pop_all()
            return child

    def close(self) -> None:
        """Call it when no session is running."""
        hang_up(self._socket)
        self._socket.close()
        kill_group(self._process)

    def _start(self) -> None:
        with ExitStack() as stack:
            self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            stack.enter_context(self._socket).setblocking(True)
            with theirs:
                theirs.setblocking(True)
                command = python_command(_MAIN, str(self._root), options=["-u"])
                self._process = start_child(
                    command, theirs.fileno(), stdout=subprocess.DEVNULL, env=self._environment
                )
            stack.pop_all()


def _pipe(readers: ExitStack, writers: ExitStack) -> tuple[int, int]:
    reader, writer = os.pipe()
    readers.callback(os.close, reader)
    writers.callback(os.close, writer)
    os.set_blocking(reader, False)
    return reader, writer


class Child:
    """A session's process. It calls `notify` as `ready_at` is set, and when it has ended, with a `reason`."""

    def __init__(
        self,
        launcher: Process,
        control: socket.socket,
        output: int,
        report: int,
        notify: Callable[[], object],
    ) -> None:
        self.ready_at: float | None = None
        self.reason: str | None = None
        self.failures: list[str] = []
        self._launcher, self._control, self._notify = launcher, control, notify
        self._output, self._report = output, report
        self._tail = self._reported = b""
        self._thread = threading.Thread(target=self._watch, name="tensmith-session", daemon=True)
        self._thread.start()

    @property
    def output(self) -> str:
        return self._tail.decode(errors="replace").strip()

    def stop(self) -> None:
        if self.reason is None:
            with suppress(OSError):
                self._control.send(b"stop")
        self._thread.join()

    def _watch(self) -> None:
        poll, readers = select.poll(), {self._output: self._read_output, self._report: self._read_report}
        for source in (self._control.fileno(), *readers):
            poll.register(source, select.POLLIN)
        while self._control.fileno() not in (ready := dict(poll.poll())):
            for source in ready:
                if not readers[source]():
                    poll.unregister(source)
        for read in readers.values():
            read()
        try:
            self.reason = self._read_outcome()
        finally:
            os.close(self._output)
            os.close(self._report)
            self._notify()

    def _read_output(self) -> bool:
        """False at its end. One read empties a pipe."""
        piece = _read(self._output)
        self._tail = (self._tail + piece)[-LAST_OUTPUT_BYTES:]
        return bool(piece)

    def _read_report(self) -> bool:
        self._reported += (piece := _read(self._report))
        if self.ready_at is None and self._reported.startswith(READY):
            self.ready_at = time.monotonic()
            self._notify()
        return bool(piece)

    def _read_outcome(self) -> str:
        try:
            status = int(self._control.recv(MESSAGE_BYTES))
        except (OSError, ValueError):
            return f"the server's launcher {describe_exit(self._launcher.wait(), brief=True)}"
        try:
            report = json.loads(self._reported.removeprefix(READY))
        except ValueError:
            return f"the session's process {describe_exit(status, brief=True)}"
        self.failures = report["failures"]
        return report["reason"] or "the session's process was told to stop"


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 20)
    except BlockingIOError:
        return b""
