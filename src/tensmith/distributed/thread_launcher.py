"""Workers that are threads of the controller's process."""

import ctypes
import threading
import time
from contextlib import closing
from functools import partial

from tensmith.base.resources import Resource, close_all
from tensmith.collectives import AlgorithmCollection
from tensmith.collectives.communicator import Communicator
from tensmith.collectives.memory import SharedMemory
from tensmith.distributed.cores import thread_share
from tensmith.distributed.launcher import Launcher, Settings
from tensmith.distributed.links import Links, linked_pair
from tensmith.distributed.server import WorkerSetup, serve

_GRACE_SECONDS = 0.5


class ThreadLauncher(Launcher):
    def __init__(self, algorithms: AlgorithmCollection) -> None:
        super().__init__()
        self._algorithms = algorithms
        self._threads: list[threading.Thread] = []
        self._memory: SharedMemory | None = None

    def start(self, count: int) -> None:
        self._memory = SharedMemory.create(count)
        for rank in range(count):
            ours, theirs = linked_pair()
            self.links.append(ours)
            arguments = theirs, partial(self._set_up, self._memory.descriptor, rank, count)
            thread = threading.Thread(
                target=_work, args=arguments, name=f"tensmith-worker-{rank}", daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:
                theirs.close()
                raise OSError(str(error)) from error
            self._threads.append(thread)

    def describe_exit(self, rank: int) -> str:
        return "ended"

    def join(self, deadline: float) -> None:
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        """A thread cannot be killed. One that is stuck outside Python frees its own things if it returns."""
        for links in self.links:
            links.hang_up()
        self.join(time.monotonic() + _GRACE_SECONDS)
        for thread in filter(threading.Thread.is_alive, self._threads):
            ident, exception = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, exception)
        self.join(time.monotonic() + _GRACE_SECONDS)
        close_all(owned.close for owned in (*self.links, self._memory) if owned)

    def _set_up(self, descriptor: int, rank: int, count: int, settings: Settings) -> WorkerSetup:
        memory = SharedMemory.attach(descriptor)  # its own mapping, which must outlive a stuck thread
        try:
            communicator = Communicator(memory, rank, self._algorithms)
        except BaseException:
            memory.close()
            raise
        return WorkerSetup(communicator, memory, thread_share(count, settings.threads))


def _work(links: Links, set_up: partial[WorkerSetup]) -> None:
    with closing(Resource("workers", links.close)):
        serve(links, set_up)
