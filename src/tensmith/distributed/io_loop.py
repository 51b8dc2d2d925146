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


class _Peer:
    def __init__(self, rank: int, links: Links) -> None:
        self.rank, self.links = rank, links
        self.outbox: deque[memoryview] = deque()
        self.header = self.unfilled = blank(HEADER.size)
        self.body: memoryview | None = None
        self.blocked = False


class IoLoop:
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
        self._peers = [_Peer(rank, ends) for rank, ends in enumerate(links)]
        self._posted: deque[Mapping[int, Message]] = deque()
        self._stopping = False
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poll = select.epoll()
        self.thread = threading.Thread(target=self._run, name="tensmith-io-loop", daemon=True)
        self.thread.start()

    def post(self, messages: Mapping[int, Message]) -> None:
        """Queue a message for each of some ranks: all or none, even if interrupted."""
        self._posted.append(messages)
        os.eventfd_write(self._wakeup, 1)

    def wait_for(
        self, condition: Callable[[], object], deadline: Callable[[], float] = lambda: math.inf
    ) -> None:
        """Wait until `condition` holds or `deadline` has passed. The caller must not hold the lock."""
        wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
        while True:
            with self.lock:
                if condition() or (left := deadline() - time.monotonic()) <= 0:
                    return
                self._waiters.append(wakeup)
            with suppress(queue.Empty):
                wakeup.get(timeout=left if left < threading.TIMEOUT_MAX else None)

    def stragglers(self) -> list[int]:
        """The workers that others are waiting to meet."""
        with self.lock:
            return sorted(self.connected - self.arrived)

    def send_alarm(self, alarm: Alarm) -> None:
        for peer in self._peers:
            with suppress(OSError):  # its death is noticed by reading
                peer.links.alarms.send(bytes([alarm]), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._stopping = True
        os.eventfd_write(self._wakeup, 1)
        self.thread.join()
        self._poll.close()
        os.close(self._wakeup)
        self._posted.clear()
        self._peers = []

    def _wake(self) -> None:
        while self._waiters:
            self._waiters.pop().put(None)

    def _run(self) -> None:
        peers = {peer.links.commands.fileno(): peer for peer in self._peers}
        try:
            for descriptor in (self._wakeup, *peers):
                self._poll.register(descriptor, select.EPOLLIN)
            while not self._stopping and self.dead is None:
                for descriptor, events in self._poll.poll():
                    if descriptor == self._wakeup:
                        self._take_posted()
                    elif events == select.EPOLLOUT:
                        self._write(peers[descriptor])
                    else:
                        self._read(peers[descriptor])
        finally:
            for peer in self._peers:
                peer.links.hang_up()  # a session cannot go on without one of its workers
            with self.lock:
                self.connected.clear()
                self._wake()

    def _take_posted(self) -> None:
        os.eventfd_read(self._wakeup)
        while self._posted:
            for rank, message in self._posted.popleft().items():
                self._peers[rank].outbox.extend(map(memoryview, (message.header(), message.body)))
                self.backlog += HEADER.size + len(message.body)
        for peer in self._peers:
            if peer.outbox and not peer.blocked and peer.rank in self.connected:
                self._write(peer)

    def _write(self, peer: _Peer) -> None:
        outbox, flags = peer.outbox, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
        with suppress(OSError):  # it is full, or dead, which reading notices
            while outbox:
                sent = peer.links.commands.sendmsg(islice(outbox, _BUFFERS_PER_SEND), (), flags)
                self.backlog -= sent
                while outbox and len(outbox[0]) <= sent:
                    sent -= len(outbox.popleft())
                if sent:
                    outbox[0] = outbox[0][sent:]
        if peer.blocked != bool(outbox):
            peer.blocked = bool(outbox)
            self._poll.modify(peer.links.commands, select.EPOLLIN | (select.EPOLLOUT if outbox else 0))

    def _read(self, peer: _Peer) -> None:
        """Take whatever has come, straight into the header or the body that it belongs to."""
        while True:
            if peer.unfilled:
                try:
                    count = peer.links.commands.recv_into(peer.unfilled, 0, socket.MSG_DONTWAIT)
                except BlockingIOError:
                    return
                except OSError:
                    count = 0
                if not count:
                    self._disconnect(peer)
                    return
                peer.unfilled = peer.unfilled[count:]
                continue
            kind, _, number, length = HEADER.unpack(peer.header)
            if peer.body is None:
                peer.body = peer.unfilled = blank(length)
                continue
            body, peer.body, peer.unfilled = peer.body, None, peer.header
            with self.lock:
                self.last_heard = time.monotonic()
                if self._deliver(peer.rank, kind, number, body):
                    self._wake()
            return

    def _disconnect(self, peer: _Peer) -> None:
        self._poll.unregister(peer.links.commands)
        with self.lock:
            self.connected.discard(peer.rank)
            if self.dead is None and peer.rank not in self._finishing:
                self.dead = peer.rank
            self._wake()

    def _deliver(self, rank: int, kind: int, number: int, body: Body) -> bool:
        """Whether it is worth waking those who wait."""
        if kind in (Kind.ANSWER, Kind.SKIPPED) and (ticket := self.tickets.get(number)):  # or no one waits
            ticket.answers[rank] = body if kind == Kind.ANSWER else None
            return ticket.complete
        if kind == Kind.FAILED and number == self.epoch.number:
            known, failure = self.epoch.failure, unpack(body)
            if known is None:
                self.send_alarm(Alarm.ABORT)
            if known is None or (known[1].is_victim and not failure.is_victim):
                self.epoch.failure = rank, failure
        elif kind == Kind.ARRIVED:
            self.arrived.add(rank)
            if len(self.arrived) == len(self._peers):
                if number == Kind.FINISH:
                    self._finishing.update(self.arrived)
                else:
                    self.arrived.clear()
                self.send_alarm(Alarm.GO)
        return True
