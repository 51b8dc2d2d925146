"""Workers that are child processes, linked to the controller by unnamed Unix sockets."""

import os
import socket
import time
from contextlib import ExitStack, closing
from functools import partial

from tensmith.base.os import processes
from tensmith.base.resources import Resource
from tensmith.collectives.communicator import Communicator
from tensmith.collectives.memory import SharedMemory
from tensmith.distributed.cores import claim_cores, thread_share, worker_environment
from tensmith.distributed.launcher import PYTHON_OPTIONS, Launcher, Settings
from tensmith.distributed.links import Links, linked_pair
from tensmith.distributed.server import WorkerSetup, serve


class ProcessLauncher(Launcher):
    def __init__(self, threads: int | None) -> None:
        super().__init__()
        self._threads = threads
        self._processes: list[processes.Process] = []
        self._owned = ExitStack()

    def start(self, count: int) -> None:
        memory = self._owned.enter_context(closing(SharedMemory.create(count)))
        environment = worker_environment(count, self._threads)
        for rank in range(count):
            ours, theirs = linked_pair()
            self.links.append(self._owned.enter_context(closing(ours)))
            with closing(theirs):
                descriptors = [memory.descriptor, *(end.fileno() for end in theirs.sockets)]
                command = processes.python_command(
                    __name__, rank, count, *descriptors, options=PYTHON_OPTIONS
                )
                process = processes.start_child(command, pass_fds=descriptors, env=environment)
            self._processes.append(process)
            self._owned.callback(Resource("workers", partial(processes.kill_group, process)).close)

    def describe_exit(self, rank: int) -> str:
        return processes.describe_exit(processes.await_exit(self._processes[rank], time.monotonic() + 1))

    def join(self, deadline: float) -> None:
        for process in self._processes:
            processes.await_exit(process, deadline)

    def close(self) -> None:
        self._owned.close()


def main(rank: int, count: int, memory_descriptor: int, *descriptors: int) -> None:
    """A worker process's life."""
    links = Links(*(socket.socket(fileno=descriptor) for descriptor in descriptors))
    links.die_with_controller()

    def set_up(settings: Settings) -> WorkerSetup:
        threads = thread_share(count, settings.threads)
        claim_cores(rank, count, threads)
        memory = SharedMemory.attach(memory_descriptor)
        os.close(memory_descriptor)
        return WorkerSetup(Communicator(memory, rank, settings.algorithms), memory, threads)

    serve(links, set_up)
    links.close()
