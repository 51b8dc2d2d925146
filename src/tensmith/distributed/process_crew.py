"""Workers that are child processes, linked to the controller by unnamed Unix sockets."""

import os
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from functools import partial

from tensmith.base.resources import Resource
from tensmith.collectives.communicator import Communicator
from tensmith.collectives.memory import SharedMemory
from tensmith.distributed.cores import claim_cores, thread_share, worker_environment
from tensmith.distributed.crew import Crew, Settings, python_command
from tensmith.distributed.links import Links, linked_pair
from tensmith.distributed.server import Seat, serve

_POLL_SECONDS = 0.001


class ProcessCrew(Crew):
    def __init__(self, threads: int | None) -> None:
        super().__init__()
        self._threads = threads
        self._processes: list[subprocess.Popen[bytes]] = []
        self._owned = ExitStack()

    def start(self, count: int) -> None:
        memory = self._owned.enter_context(closing(SharedMemory.create(count)))
        environment = worker_environment(count, self._threads)
        for rank in range(count):
            ours, theirs = linked_pair()
            self.links.append(self._owned.enter_context(closing(ours)))
            with closing(theirs):
                descriptors = [memory.descriptor, *(end.fileno() for end in theirs.sockets)]
                process = subprocess.Popen(
                    python_command(__name__, rank, count, *descriptors),
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env=environment,
                    start_new_session=True,  # Ctrl-C reaches the controller alone
                )
            self._processes.append(process)
            self._owned.callback(Resource("workers", partial(kill_group, process)).close)

    def fate(self, rank: int) -> str:
        return describe_exit(self._processes[rank])

    def join(self, deadline: float) -> None:
        for process in self._processes:
            await_exit(process, deadline)

    def close(self) -> None:
        self._owned.close()


def await_exit(process: subprocess.Popen[bytes], deadline: float) -> os.waitid_result | None:
    """Wait without reaping, so that the number of its process group cannot pass to another."""
    with suppress(ChildProcessError):  # the program ignores SIGCHLD, or reaps children itself
        while not (status := os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)):
            if time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        return status
    process.poll()
    return None


def describe_exit(process: subprocess.Popen[bytes]) -> str:
    status = await_exit(process, time.monotonic() + 1)
    if status is None:
        return "hung up"
    code = status.si_status
    if status.si_code == os.CLD_EXITED:
        return f"exited with status {code}"
    hint = "; the machine may be out of memory" if code == signal.SIGKILL else ""
    return f"was killed by signal {code} ({signal.strsignal(code)}){hint}"


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and whatever it has started."""
    await_exit(process, 0)
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def main(rank: int, count: int, memory_descriptor: int, *descriptors: int) -> None:
    """A worker process's life."""
    links = Links(*(socket.socket(fileno=descriptor) for descriptor in descriptors))
    links.die_with_controller()

    def take_seat(settings: Settings) -> Seat:
        threads = thread_share(count, settings.threads)
        claim_cores(rank, count, threads)
        memory = SharedMemory.attach(memory_descriptor)
        os.close(memory_descriptor)
        return Seat(Communicator(memory, rank, settings.algorithms), memory, threads)

    serve(links, take_seat)
    links.close()
