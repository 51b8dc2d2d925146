"""Messages between the ranks of an MPI job, with waits that sleep, notice mismatches and can be aborted.

Only MPI's point-to-point calls carry data. Its collectives cannot be abandoned after a failure, do not check
that the ranks agree, lack the 16-bit floats, and need not give every rank the same bits.

Before a collective each rank tells the others what it was asked to do, and data moves only if they agree.
A `send` is a letter: whichever wait of the receiver sees it first takes it in, so senders never deadlock.
"""

import os
import pickle
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensmith.collectives.errors import AbortedError, CollectiveError
from tensmith.collectives.memory import SharedMemory

Transfer: TypeAlias = tuple[int, NDArray[Any]]  # a peer, and a contiguous array

_NOTE, _DATA, _LETTER = range(3)  # tags
_PIECE_BYTES = 1 << 30  # before version 4, MPI counts in 32 bits
_SPIN_SECONDS = 0.002
_MAX_SLEEP_SECONDS = 0.01
_FIRST_PROBE_SECONDS = 0.2


class _Collective(NamedTuple):
    group: int
    description: str


class _Envelope(NamedTuple):
    group: int
    contents: str
    size: int


class _Probe(NamedTuple):
    """Passed along from each rank that waits for a letter to the one that it waits for."""

    path: tuple[int, ...]
    wait: int  # which of its waits the first rank was in
    letters: int  # how many the last rank has had from the addressee


class _Letter(NamedTuple):
    contents: str
    data: NDArray[np.uint8]
    requests: list[Any]


class Wire:
    """Peers are ranks in the session, and a `group` is any number that its members agree on."""

    def __init__(self, world: Any, memory: SharedMemory) -> None:
        from mpi4py import MPI

        self._mpi, self._world, self._memory = MPI, world, memory
        self.rank: int = world.rank
        self._status = MPI.Status()
        self._start_afresh()

    def agree(self, group: int, peers: Sequence[int], description: str) -> None:
        """Wait until all `peers` have come to a collective, which must be the same as this rank's."""
        ours = _Collective(group, description)
        for peer in peers:
            self._note(peer, ours)

        def all_agree() -> bool:
            for peer in peers:
                if (calls := self._calls[peer]) and calls[0] != ours:
                    raise self._mismatch(description, peer, calls[0].description)
            return all(self._calls[peer] for peer in peers) and self._done(self._sending)

        self._wait(all_agree)
        for peer in peers:
            self._calls[peer].popleft()

    def exchange(self, sends: Iterable[Transfer], receives: Iterable[Transfer]) -> None:
        """Move the data of a collective that has been agreed on."""
        requests = [request for peer, array in receives for request in self._post_receive(array, peer, _DATA)]
        for peer, array in sends:
            self._post_send(array, peer, _DATA)
        self._wait(lambda: self._done(requests) and self._done(self._sending))

    def send(self, group: int, peer: int, contents: str, array: NDArray[Any]) -> None:
        self._note(peer, _Envelope(group, contents, array.nbytes))
        self._post_send(array, peer, _LETTER)
        self._letters_to[peer] += 1
        self._wait(lambda: self._done(self._sending))

    def receive(self, group: int, peer: int, contents: str) -> NDArray[np.uint8]:
        inbox, description = self._inboxes[group, peer], f"receive of {contents}"
        self._waits += 1
        self._probes.clear()
        started, patience = time.monotonic(), _FIRST_PROBE_SECONDS

        def arrived() -> bool:
            nonlocal patience
            if inbox:
                return self._done(inbox[0].requests)
            if calls := self._calls[peer]:  # which cannot end without this rank
                raise self._mismatch(description, peer, calls[0].description)
            if time.monotonic() - started > patience:
                patience *= 2
                self._note(peer, _Probe((self.rank,), self._waits, self._letters_from[peer]))
            self._pass_probes_to(peer)
            return False

        self._wait(arrived)
        letter = inbox.popleft()
        if letter.contents != contents:
            raise self._mismatch(description, peer, f"send of {letter.contents}")
        return letter.data

    def settle(self) -> None:
        """Discard whatever is still on its way. All ranks call this at about the same time."""
        mpi, status = self._mpi, self._status
        for request in filter(None, self._receiving):  # a finished request is false
            request.Cancel()
            request.Wait(status)
            self._taken -= status.Is_cancelled()
        expected = np.zeros(1, np.int64)
        self._world.Reduce_scatter_block(self._sent, expected)
        for _ in range(int(expected[0]) - self._taken):
            self._world.Probe(status=status)
            self._world.Recv(bytearray(status.Get_count()), status.source, status.tag)
        mpi.Request.Waitall(self._sending)
        self._start_afresh()

    def _start_afresh(self) -> None:
        # A request keeps its buffer alive, so those of an abandoned wait stay here until `settle`.
        self._sending: list[Any] = []
        self._receiving: list[Any] = []
        self._sent, self._taken = np.zeros(self._world.size, np.int64), 0
        self._calls: defaultdict[int, deque[_Collective]] = defaultdict(deque)
        self._inboxes: defaultdict[tuple[int, int], deque[_Letter]] = defaultdict(deque)
        self._letters_to: Counter[int] = Counter()
        self._letters_from: Counter[int] = Counter()
        self._probes: list[_Probe] = []
        self._waits = 0

    def _note(self, peer: int, note: _Collective | _Envelope | _Probe) -> None:
        self._post_send(np.frombuffer(pickle.dumps(note), np.uint8), peer, _NOTE)

    def _post_send(self, array: NDArray[Any], peer: int, tag: int) -> None:
        for piece in _pieces(array):
            self._sending.append(self._world.Isend(piece, peer, tag))
            self._sent[peer] += 1

    def _post_receive(self, array: NDArray[Any], peer: int, tag: int) -> list[Any]:
        requests = [self._world.Irecv(piece, peer, tag) for piece in _pieces(array)]
        self._receiving = [*filter(None, self._receiving), *requests]
        self._taken += len(requests)
        return requests

    def _done(self, requests: list[Any]) -> bool:
        if self._mpi.Request.Testall(requests):
            requests.clear()
        return not requests

    def _wait(self, finished: Callable[[], bool]) -> None:
        started = time.monotonic()
        while True:
            if self._memory.aborted:
                raise AbortedError("the collective was aborted, because another worker failed")
            self._read_notes()
            if finished():
                return
            # MPI moves data only while it is polled, so sleep for a small part of the time spent so far.
            if (waited := time.monotonic() - started) < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 200, _MAX_SLEEP_SECONDS))

    def _read_notes(self) -> None:
        status = self._status
        while self._world.Iprobe(tag=_NOTE, status=status):
            peer, text = status.source, bytearray(status.Get_count())
            self._world.Recv(text, peer, _NOTE)
            self._taken += 1
            note = pickle.loads(text)
            if isinstance(note, _Collective):
                self._calls[peer].append(note)
            elif isinstance(note, _Envelope):
                data = np.empty(note.size, np.uint8)
                letter = _Letter(note.contents, data, self._post_receive(data, peer, _LETTER))
                self._inboxes[note.group, peer].append(letter)
                self._letters_from[peer] += 1
            else:
                self._probes.append(note)

    def _pass_probes_to(self, peer: int) -> None:
        while self._probes:
            path, wait, letters = self._probes.pop()
            if letters != self._letters_to[path[-1]]:
                continue  # a letter is on its way to that rank
            if self.rank not in path:
                self._note(peer, _Probe((*path, self.rank), wait, self._letters_from[peer]))
            elif (path[0], wait) == (self.rank, self._waits):
                self._memory.abort()
                raise CollectiveError(
                    f"mismatched collectives: workers {list(path)} all wait to receive from the next"
                )

    def _mismatch(self, ours: str, peer: int, theirs: str) -> CollectiveError:
        self._memory.abort()
        difference = f"{theirs} in another group" if ours == theirs else theirs
        return CollectiveError(
            f"mismatched collectives: worker {self.rank} called {ours}, but worker {peer} called {difference}"
        )


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    data = array.reshape(-1).view(np.uint8)
    return (data[start : start + _PIECE_BYTES] for start in range(0, data.size, _PIECE_BYTES))
