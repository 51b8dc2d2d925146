"""Turns many functions into objects, on all cores when there are enough of them.

One lock covers all of LLVM in a process, and LLVM's memory stays with it, so large jobs go to fresh
processes.
"""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import BinaryIO

from tensmith.backends.llvm.machine import Machine
from tensmith.backends.llvm.target import TargetLowering
from tensmith.backends.llvm.text import llvm_text
from tensmith.base.errors import TensmithError
from tensmith.base.host import usable_cores
from tensmith.base.os import anonymous_file
from tensmith.base.os.processes import Process, describe_exit, kill_group, python_command, start_child
from tensmith.base.resources import Resource
from tensmith.ir.loop.nodes import Function

# LLVM compiles about this much text in the time that a worker takes to start.
_TEXT_PER_WORKER = 300_000
_MAX_WORKERS = 16  # one process writes all their text, and cannot keep more of them busy


def compile_functions(
    functions: Sequence[Function],
    lowering: TargetLowering,
    progress: Callable[[int], None] = lambda done: None,
) -> list[bytes]:
    """An object for each function. `progress` is told how many are done."""
    texts = ((index, llvm_text(function, lowering)) for index, function in enumerate(functions))
    backlog: deque[tuple[int, str]] = deque()
    written, machine = 0, lowering.machine()
    for job in texts:
        backlog.append(job)
        written += len(job[1])
        if (written > 2 * _TEXT_PER_WORKER or lowering.may_abort) and sys.executable:
            expected = written * len(functions) // len(backlog)
            count = min(usable_cores(), _MAX_WORKERS, len(functions), expected // _TEXT_PER_WORKER or 1)
            results = _in_workers(functions, backlog, texts, machine, count)
            break
    else:
        results = _in_process(backlog, machine)
    objects = [b""] * len(functions)
    with closing(results):
        for done, (index, code) in enumerate(results, 1):
            objects[index] = code
            progress(done)
    return objects


def _in_process(
    backlog: deque[tuple[int, str]], machine: Machine
) -> Generator[tuple[int, bytes], None, None]:
    from tensmith.backends.llvm.optimiser import object_code  # a job in workers never loads LLVM here

    return ((index, object_code(text, machine)) for index, text in backlog)


def _in_workers(
    functions: Sequence[Function],
    backlog: deque[tuple[int, str]],
    unwritten: Iterator[tuple[int, str]],
    machine: Machine,
    count: int,
) -> Generator[tuple[int, bytes], None, None]:
    with ExitStack() as stack:
        busy = {worker.connection: worker for worker in (_Worker(stack) for _ in range(count))}
        while busy:
            # Write the next function's text while the workers compile, and block only when all is written.
            if job := next(unwritten, None):
                backlog.append(job)
            for connection in wait(list(busy), timeout=0 if job else None):
                assert isinstance(connection, Connection)
                worker = busy[connection]
                finished, code = worker.job, worker.receive()
                if following := backlog.popleft() if backlog else next(unwritten, None):
                    index, text = following
                    worker.send(index, functions[index].name, text, machine)
                else:
                    del busy[connection]
                if finished is not None:
                    yield finished, code


class _Worker:
    """A process that answers once when it is ready, and then once for each job. `stack` owns it."""

    def __init__(self, stack: ExitStack) -> None:
        self.job: int | None = None
        self._activity = "starting"
        try:
            self.connection, theirs = Pipe()
            stack.enter_context(self.connection)
            with theirs:
                self._log = stack.enter_context(open(anonymous_file("log"), "rb"))  # noqa: SIM115
                self._process = _start_process(theirs.fileno(), self._log)
        except OSError as error:
            raise TensmithError(f"cannot start a compile worker: {error}") from error
        stack.callback(Resource("workers", partial(kill_group, self._process)).close)

    def send(self, job: int, name: str, text: str, machine: Machine) -> None:
        self.job, self._activity = job, f"compiling '{name}'"
        with suppress(OSError):  # `receive` reports its death
            self.connection.send((text, machine))

    def receive(self) -> bytes:
        try:
            return self.connection.recv_bytes()
        except (EOFError, OSError):
            end = describe_exit(self._process.wait(), self._activity)
            self._log.seek(0)
            last_output = self._log.read()[-2000:].decode(errors="replace")
            raise TensmithError(f"a compile worker {end}\n{last_output}".strip()) from None


def _start_process(descriptor: int, log: BinaryIO) -> Process:
    return start_child(
        python_command("tensmith.backends.llvm.worker_main", descriptor),
        new_session=False,  # Linux shares the CPUs out by session, and this work is the caller's own
        stdout=log,
        stderr=log,
        pass_fds=[descriptor],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )
