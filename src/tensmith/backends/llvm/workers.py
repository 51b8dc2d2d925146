"""A process that runs LLVM for this one."""

import pickle
import socket
from contextlib import ExitStack, suppress
from functools import partial
from typing import BinaryIO

from tensmith.backends.llvm.machine import Machine
from tensmith.base.errors import TensmithError
from tensmith.base.os import anonymous_file
from tensmith.base.os.processes import Process, describe_exit, kill_group, python_command, start_child
from tensmith.base.resources import Resource


class Worker:
    """`stack` owns it."""

    def __init__(self, stack: ExitStack) -> None:
        try:
            self._connection, theirs = socket.socketpair()
            stack.enter_context(self._connection)
            with theirs:
                for end in (self._connection, theirs):
                    end.setblocking(True)  # whatever default timeout the program has set
                self._answers = stack.enter_context(self._connection.makefile("rb"))
                self._log = stack.enter_context(open(anonymous_file("log"), "rb"))  # noqa: SIM115
                self._process = _start_process(theirs.fileno(), self._log)
        except OSError as error:
            raise TensmithError(f"cannot start a compile worker: {error}") from error
        self.kill = stack.callback(Resource("workers", partial(kill_group, self._process)).close)

    def compile(self, text: str, machine: Machine) -> bytes | None:
        """None if the worker has died."""
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            self._connection.sendall(pickle.dumps((text, machine)))
            return bytes(pickle.load(self._answers))
        return None

    def death(self, activity: str) -> TensmithError:
        end = describe_exit(self._process.wait(), activity)
        self._log.seek(0)
        last_output = self._log.read()[-2000:].decode(errors="replace")
        return TensmithError(f"a compile worker {end}\n{last_output}".strip())


def _start_process(descriptor: int, log: BinaryIO) -> Process:
    # Importing the packages above the worker's would take five times as long as all the rest of its start.
    skipped = ("tensmith", "tensmith.backends")
    return start_child(
        python_command("tensmith.backends.llvm.worker_main", descriptor, skipped=skipped),
        new_session=False,  # Linux shares the CPUs out by session, and this work is the caller's own
        stdout=log,
        stderr=log,
        pass_fds=[descriptor],
    )
