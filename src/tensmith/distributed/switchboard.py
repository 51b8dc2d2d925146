"""The controller's thread that talks to every worker.

With all traffic on this thread, queueing never waits for a busy worker, Ctrl-C cannot cut a message in two,
and a failure frees the other workers even while the user's program is doing something else.
"""

import math
import os
import queue
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from tensmith.distributed.links import Links
from tensmith.distributed.messages import HEADER, Alarm, Failure, Kind, Message
from tensmith.distributed.payloads import Body, blank, unpack

_BUFFERS_PER_SEND = 256


@dataclass
class Epoch:
    """The commands between two recoveries, and the failure that spoiled them."""

    number: int = 0
    failure: tuple[int, Failure] | None = None  # with the rank


@dataclass
class Ticket:
    expected: int
    answers: dict[int, Body | None] = field(default_factory=dict)  # by rank; None from one that skipped it

    @property
    def complete(self) -> bool:
        return len(self.answers) == self.expected


class _Line:
    def __init__(self, rank: int, links: Links) -> None:
        self.rank, self.links = rank, links
        self.outbox: deque[memoryview] = deque()
        self.header = self.unfilled = blank(HEADER.size)
        self.body: memoryview | None = None
        self.blocked = False


class Switchboard:
    """Its public attributes are guarded by `lock`."""

    def __init__(self, links: Sequence[Links]) -> None:
        # Not a Condition, which is written in Python: Ctrl-C inside one can leave its lock held.
        self.lock = threading.RLock()
        self._waiters: list[queue.SimpleQueue[None]] = []
        self.epoch = Epoch()
        self.tickets: dict[int, Ticket] = {}
        self.dead: int | None = None  # the first worker to hang up unasked
        self.connected = set(range(len(links)))
        self.arrived: set[int] = set()
        self.last_heard = time.monotonic()
        self.backlog = 0  # bytes that workers have yet to take
        self._finishing: set[int] = set()
        self._lines = [_Line(rank, ends) for rank, ends in enumerate(links)]
        self._posted: deque[Mapping[int, Message]] = deque()
        self._stopping = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poll = select.epoll()
        self.thread = threading.Thread(target=self._run, name="tensmith-switchboard", daemon=True)
        self.thread.start()

    def post(self, messages: Mapping[int, Message]) -> None:
        """Queue a message for each of some ranks: all or none, even if interrupted."""
        self._posted.append(messages)
        os.eventfd_write(self._bell, 1)

    def wait_for(
        self, condition: Callable[[], object], deadline: Callable[[], float] = lambda: math.inf
    ) -> None:
        """Wait until `condition` holds or `deadline` has passed. The caller must not hold the lock."""
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        while True:
            with self.lock:
                if condition() or (left := deadline() - time.monotonic()) <= 0:
                    return
                self._waiters.append(bell)
            with suppress(queue.Empty):
                bell.get(timeout=left if left < threading.TIMEOUT_MAX else None)

    def stragglers(self) -> list[int]:
        """The workers that others are waiting to meet."""
        with self.lock:
            return sorted(self.connected - self.arrived)

    def sound(self, alarm: Alarm) -> None:
        for line in self._lines:
            with suppress(OSError):  # its death is noticed by reading
                line.links.alarms.send(bytes([alarm]), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._stopping = True
        os.eventfd_write(self._bell, 1)
        self.thread.join()
        self._poll.close()
        os.close(self._bell)
        self._posted.clear()
        self._lines = []

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop().put(None)

    def _run(self) -> None:
        lines = {line.links.commands.fileno(): line for line in self._lines}
        try:
            for descriptor in (self._bell, *lines):
                self._poll.register(descriptor, select.EPOLLIN)
            while not self._stopping and self.dead is None:
                for descriptor, events in self._poll.poll():
                    if descriptor == self._bell:
                        self._take_posted()
                    elif events == select.EPOLLOUT:
                        self._write(lines[descriptor])
                    else:
                        self._read(lines[descriptor])
        finally:
            for line in self._lines:
                line.links.hang_up()  # a session cannot go on without one of its workers
            with self.lock:
                self.connected.clear()
                self._wake()

    def _take_posted(self) -> None:
        os.eventfd_read(self._bell)
        while self._posted:
            for rank, message in self._posted.popleft().items():
                self._lines[rank].outbox.extend(map(memoryview, (message.header(), message.body)))
                self.backlog += HEADER.size + len(message.body)
        for line in self._lines:
            if line.outbox and not line.blocked and line.rank in self.connected:
                self._write(line)

    def _write(self, line: _Line) -> None:
        outbox, flags = line.outbox, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
        with suppress(OSError):  # it is full, or dead, which reading notices
            while outbox:
                sent = line.links.commands.sendmsg(islice(outbox, _BUFFERS_PER_SEND), (), flags)
                self.backlog -= sent
                while outbox and len(outbox[0]) <= sent:
                    sent -= len(outbox.popleft())
                if sent:
                    outbox[0] = outbox[0][sent:]
        if line.blocked != bool(outbox):
            line.blocked = bool(outbox)
            self._poll.modify(line.links.commands, select.EPOLLIN | (select.EPOLLOUT if outbox else 0))

    def _read(self, line: _Line) -> None:
        """Take whatever has come, straight into the header or the body that it belongs to."""
        while True:
            if line.unfilled:
                try:
                    count = line.links.commands.recv_into(line.unfilled, 0, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    return
                except OSError:
                    count = 0
                if not count:
                    self._disconnect(line)
                    return
                line.unfilled = line.unfilled[count:]
                continue
            kind, _, number, length = HEADER.unpack(line.header)
            if line.body is None:
                line.body = line.unfilled = blank(length)
                continue
            body, line.body, line.unfilled = line.body, None, line.header
            with self.lock:
                self.last_heard = time.monotonic()
                if self._deliver(line.rank, kind, number, body):
                    self._wake()
            return

    def _disconnect(self, line: _Line) -> None:
        self._poll.unregister(line.links.commands)
        with self.lock:
            self.connected.discard(line.rank)
            if self.dead is None and line.rank not in self._finishing:
                self.dead = line.rank
            self._wake()

    def _deliver(self, rank: int, kind: int, number: int, body: Body) -> bool:
        """Whether it is worth waking those who wait."""
        if kind in (Kind.ANSWER, Kind.SKIPPED) and (ticket := self.tickets.get(number)):  # or no one waits
            ticket.answers[rank] = body if kind == Kind.ANSWER else None
            return ticket.complete
        if kind == Kind.FAILED and number == self.epoch.number:
            known, failure = self.epoch.failure, unpack(body)
            if known is None:
                self.sound(Alarm.ABORT)
            if known is None or (known[1].is_victim and not failure.is_victim):
                self.epoch.failure = rank, failure
        elif kind == Kind.ARRIVED:
            self.arrived.add(rank)
            if len(self.arrived) == len(self._lines):
                if number == Kind.FINISH:
                    self._finishing.update(self.arrived)
                else:
                    self.arrived.clear()
                self.sound(Alarm.GO)
        return True
