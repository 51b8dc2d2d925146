"""The controller's side of a session: queues commands, waits for answers, and turns faults into errors."""

import atexit
import itertools
import os
import pickle
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tensmith.base.errors import ClosedError, InputError, TensmithError, WorkerError
from tensmith.base.resources import Resource, close_all
from tensmith.collectives.calls import checked_rank
from tensmith.distributed import tasks
from tensmith.distributed.crew import Crew, Settings
from tensmith.distributed.dref import DRef
from tensmith.distributed.messages import Alarm, Kind, Message
from tensmith.distributed.payloads import LARGE_BYTES, Body, pack, unpack
from tensmith.distributed.switchboard import Epoch, Switchboard, Ticket

_MAX_BACKLOG_BYTES = 256 << 20
_ABORT_SECONDS = 0.5  # for workers to leave their collectives, which shows who is really stuck
_EXIT_SECONDS = 2
_NOTHING = pack((tasks.nothing, (), {}))
_FENCE = pack((tasks.fence, (), {}))


class Team(NamedTuple):
    """A group's number on the workers, and its members' ranks in the session."""

    number: int
    ranks: tuple[int, ...]

    def member(self, worker: Any, what: str = "worker") -> int:
        return checked_rank(worker, what, len(self.ranks))


class Controller:
    """Any number of threads may use it. `bodies` map members of a team, by index, to encoded commands."""

    def __init__(self, crew: Crew, count: int, settings: Settings, shutdown_timeout: float) -> None:
        self.world = Team(0, tuple(range(count)))
        self._values: dict[weakref.ref[DRef], int] = {}
        self._dropped: deque[weakref.ref[DRef]] = deque()
        self.numbers = itertools.count(1)
        self._crew, self._timeout, self._pid = crew, shutdown_timeout, os.getpid()
        self._unfenced: set[Team] = set()
        self._death: WorkerError | None = None
        self._closed = False
        self._ending = threading.RLock()
        body = self._pickle(self.world, settings, "the algorithms")
        try:
            crew.start(count)
            self._board = Switchboard(crew.links)
        except BaseException as error:
            crew.close()
            if isinstance(error, OSError):
                raise WorkerError(f"cannot start {count} workers: {error}") from error
            raise
        self._resource = Resource("sessions", partial(_release, self._board, crew), "a session")
        try:
            self.pids, self.hosts = zip(
                *self._exchange(self.world, Kind.START, dict.fromkeys(range(count), body))
            )
        except BaseException:
            self._resource.close()
            raise
        _OPEN.add(self)

    @property
    def closed(self) -> bool:
        return self._closed or self._death is not None

    def encode(
        self, team: Team, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any] | None = None
    ) -> Body:
        """A call, with a copy of its arguments as they are now."""
        return self._pickle(team, (function, arguments, keywords or {}), "the function or its arguments")

    def call(
        self,
        team: Team,
        function: Any,
        arguments: Sequence[Any],
        keywords: Mapping[str, Any] | None = None,
        kind: Kind = Kind.CALL,
    ) -> DRef:
        body = self.encode(team, function, arguments, keywords)
        return self.queue(team, dict.fromkeys(range(len(team.ranks)), body), kind)

    def queue(self, team: Team, bodies: Mapping[int, Body], kind: Kind = Kind.CALL) -> DRef:
        if self._board.backlog > _MAX_BACKLOG_BYTES and max(map(len, bodies.values())) > LARGE_BYTES:
            self.ask(self.world)  # or a loop of copies could fill the controller's memory
        result = DRef(self, team, number := next(self.numbers))
        # A callback that runs no Python can neither find a lock held nor swallow Ctrl-C, as `__del__` could.
        self._values[weakref.ref(result, self._dropped.append)] = number
        self.require_open()
        with self._board.lock:
            self._post(team, kind, number, bodies)
        return result

    def ask(self, team: Team, bodies: Mapping[int, Body] | None = None) -> list[Any]:
        """Wait for the team to finish its queue, and get each member's answer: None without a body."""
        return self._exchange(
            team, Kind.ASK, dict.fromkeys(range(len(team.ranks)), _NOTHING) | dict(bodies or {})
        )

    def ask_one(self, team: Team, worker: int, function: Callable[..., Any], *arguments: Any) -> Any:
        index = team.member(worker)
        return self.ask(team, {index: self.encode(team, function, arguments)})[index]

    def fetch_array(self, team: Team, worker: int, source: DRef) -> NDArray[Any]:
        array: NDArray[Any] = self.ask_one(team, worker, tasks.as_array, source)
        return array if array.flags.writeable else array.copy()

    def free(self, team: Team, number: int) -> None:
        with suppress(ClosedError, WorkerError):  # then there is nothing left to free
            self.call(team, tasks.free, (number,), kind=Kind.STORE)

    def shutdown(self, timeout: float | None = None) -> None:
        if os.getpid() != self._pid:
            return
        with self._ending:
            if self._closed:
                return
            try:
                if self._death is None:
                    self._finish(self._timeout if timeout is None else timeout)
            finally:
                self.kill()

    def kill(self) -> None:
        """End the workers now, whatever they are doing."""
        with self._board.lock:
            self._closed = True
        with self._ending:
            self._resource.close()

    def _pickle(self, team: Team, value: object, what: str) -> Body:
        def reduce_dref(item: object) -> Any:
            return item.reduce_for(self, team) if isinstance(item, DRef) else NotImplemented

        try:
            return pack(value, reduce_dref)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot send {what} to the workers: {error}") from error

    def require_open(self) -> None:
        if os.getpid() != self._pid:
            raise ClosedError("a session cannot be used in a forked child of the process that opened it")
        if self._closed:
            raise ClosedError("the session has been shut down")
        if self._board.dead is not None:
            raise self._bury(self._board.dead)

    def _bury(self, rank: int) -> WorkerError:
        with self._ending:
            if self._death is None:
                self._death = WorkerError(f"worker {rank} {self._crew.fate(rank)}", rank)
                self._resource.close()
        return WorkerError(str(self._death), rank)

    def _post(self, team: Team, kind: Kind, number: int, bodies: Mapping[int, Body]) -> None:
        """Needs the switchboard's lock."""
        if self._closed or self._board.dead is not None:
            return  # since the caller checked. The next call says so
        if self._dropped:
            numbers = [self._values.pop(self._dropped.popleft()) for _ in range(len(self._dropped))]
            body = pack((tasks.forget, (numbers,), {}))
            self._board.post(dict.fromkeys(self.world.ranks, Message(Kind.STORE, body=body)))
        if kind != Kind.STORE:
            # A worker that moved on to another group would never meet one left waiting in this group.
            for other in sorted(self._unfenced - {team}):
                if not set(other.ranks).isdisjoint(team.ranks):
                    self._board.post(dict.fromkeys(other.ranks, Message(Kind.CALL, other.number, 0, _FENCE)))
                    self._unfenced.remove(other)
            (self._unfenced.add if kind == Kind.CALL else self._unfenced.discard)(team)
        self._board.post(
            {team.ranks[i]: Message(kind, team.number, number, body) for i, body in bodies.items()}
        )

    def _exchange(self, team: Team, kind: Kind, bodies: Mapping[int, Body]) -> list[Any]:
        self.require_open()
        board, ticket, number = self._board, Ticket(len(bodies)), next(self.numbers)

        def settled() -> bool:
            blamed = epoch.failure is not None and not epoch.failure[1].is_victim
            superseded = epoch is not board.epoch
            return blamed or superseded or ticket.complete or not board.connected

        try:
            with board.lock:
                epoch, board.tickets[number] = board.epoch, ticket
                self._post(team, kind, number, bodies)
            board.wait_for(settled)
        finally:
            board.tickets.pop(number, None)
        with board.lock:
            if epoch.failure is not None:
                if epoch is board.epoch and not self._closed and board.connected:
                    board.post(
                        dict.fromkeys(self.world.ranks, Message(Kind.RECOVER, number=epoch.number + 1))
                    )
                    board.epoch = Epoch(epoch.number + 1)
                raise _worker_error(epoch)
        if not ticket.complete:
            self.require_open()
            raise TensmithError("the session has lost its connections to the workers")
        try:
            return [unpack(ticket.answers[rank] or b"") for rank in team.ranks]
        except Exception as error:
            raise TensmithError(f"cannot unpickle a worker's value: {error!r}") from error

    def _finish(self, timeout: float) -> None:
        board = self._board
        with board.lock:
            if self._unfenced:
                self._post(self.world, Kind.CALL, 0, dict.fromkeys(self.world.ranks, _FENCE))
            board.sound(Alarm.REPORT_PROGRESS)
            board.post(dict.fromkeys(self.world.ranks, Message(Kind.FINISH)))
            self._closed, board.last_heard = True, time.monotonic()
        board.wait_for(lambda: not board.connected, lambda: board.last_heard + timeout)
        if stuck := board.stragglers():
            board.sound(Alarm.ABORT)
            deadline = time.monotonic() + _ABORT_SECONDS
            board.wait_for(lambda: not board.stragglers(), lambda: deadline)
            stuck = board.stragglers() or (stuck if board.epoch.failure else [])
        if not stuck and board.dead is None:
            self._crew.join(board.last_heard + max(timeout, _EXIT_SECONDS))
        if board.epoch.failure is not None and not (stuck and board.epoch.failure[1].is_victim):
            raise _worker_error(board.epoch)
        if stuck:
            who = f"worker {stuck[0]}" if len(stuck) == 1 else f"workers {stuck}"
            raise WorkerError(f"shutdown ended {who}, stuck in a command for {timeout:g} seconds", stuck[0])
        if board.dead is not None:
            raise self._bury(board.dead)


def _worker_error(epoch: Epoch) -> WorkerError:
    assert epoch.failure is not None
    rank, failure = epoch.failure
    message = f"worker {rank} raised {failure.summary}\n\n{failure.traceback}"
    return WorkerError(message, rank, failure.traceback)


def _release(board: Switchboard, crew: Crew) -> None:
    steps = board.close, crew.close
    if threading.current_thread() is board.thread:  # the garbage collector runs on any thread
        threading.Thread(target=close_all, args=(steps,)).start()
    else:
        close_all(steps)


_OPEN: weakref.WeakSet[Controller] = weakref.WeakSet()


@atexit.register
def _shut_down_forgotten() -> None:
    close_all(controller.shutdown for controller in list(_OPEN))


def _disown_in_child() -> None:
    for controller in _OPEN:
        controller._resource.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_in_child)
