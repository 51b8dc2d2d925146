"""Runs a collective as a series of rounds, each of which applies the plan to one window of every block.

A rank *announces* each round, and *meets* the others' announcements before it touches their buffers or its
own output. That finds mismatched calls before they do harm. It also shows that everyone has finished the
round before, so the two halves of the scratch can alternate with no further waiting: a rank fills one while
its peers still read the other. Only a rank that lent its own buffers waits for the others at the end.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tensmith.base.dtypes import int64, pointer, uint64
from tensmith.collectives.layout import (
    SIGNAL_BITS,
    STAGED,
    CallRecord,
    Host,
    Link,
    Port,
    RoundHeader,
    Routine,
    State,
    Status,
)
from tensmith.collectives.native.view import View, record
from tensmith.ir.expr.scalar import Expr, bitcast, cast, equal, expr, not_equal, select, smaller
from tensmith.ir.loop.builder import Array, Builder, Cell
from tensmith.ir.loop.nodes import Function

_COMPARED = (
    (RoundHeader.DESCRIPTION, CallRecord.DESCRIPTION),
    (RoundHeader.BYTES, CallRecord.BYTES),
    (RoundHeader.DIGEST, CallRecord.DIGEST),
)


def round_functions() -> tuple[Function, ...]:
    return _announce(), _meet(), _signal(), _wait(), _barrier(), _run()


@contextmanager
def exclusively(view: View) -> Iterator[Cell]:
    """A call's body, which leaves by `break_` with its status in the cell. Returns that status."""
    b = view.state.builder
    with b.if_(not_equal(view.state.atomic("exchange", State.BUSY, 1, "acquire"), 0)):
        b.return_(Status.BUSY)
    status = b.cell(view.host.load(Host.FAULT, ordering="monotonic"), "status")
    with b.forever():
        with b.if_(not_equal(status.value, 0)):
            b.break_()
        yield status
        b.break_()
    view.state.store(State.BUSY, 0, ordering="release")
    b.return_(status.value)


def _announce() -> Function:
    b = Builder("announce")
    call = record(b, "call")
    view = View.of_call(call)
    state, header = view.state, view.header(view.rank)
    for slot, source in _COMPARED:
        header[slot] = call[source]
    header[RoundHeader.INPUT], header[RoundHeader.OUTPUT] = state[State.INPUT], state[State.OUTPUT]
    flag = header.address(RoundHeader.ROUND)
    view.call(Routine.RAISE_FLAG, state.base, flag, state[State.ROUND], 0, state[State.WORKERS])
    return b.finish()


def _meet() -> Function:
    """Even after a mismatch it hears from everyone, so that all ranks stay in step for the next call."""
    b = Builder("meet", returns=int64)
    call = record(b, "call")
    view = View.of_call(call)
    state, status = view.state, b.cell(expr(Status.DONE), "status")
    with b.loop(b.index(state[State.WORKERS]), "peer") as peer:
        header = view.header(peer)
        view.attempt(
            Routine.AWAIT_FLAG, state.base, header.address(RoundHeader.ROUND), state[State.ROUND], peer
        )
        first, second, third = (not_equal(header[slot], call[own]) for slot, own in _COMPARED)
        with b.if_(first | second | third):
            state[State.OTHER_RANK], state[State.OTHER_BYTES] = peer, header[RoundHeader.BYTES]
            state[State.OTHER_DESCRIPTION] = header[RoundHeader.DESCRIPTION]
            status.value = Status.MISMATCH
    b.return_(status.value)
    return b.finish()


def _signal() -> Function:
    b = Builder("signal")
    view, peer, number = View(record(b, "state")), b.parameter("peer", int64), b.parameter("number", int64)
    flag, value = view.link(view.rank, peer, Link.SIGNALS), view.state[State.ROUND] << SIGNAL_BITS | number
    view.call(Routine.RAISE_FLAG, view.state.base, flag, value, peer, peer + 1)
    return b.finish()


def _wait() -> Function:
    b = Builder("wait", returns=int64)
    view, peer, number = View(record(b, "state")), b.parameter("peer", int64), b.parameter("number", int64)
    flag, goal = view.link(peer, view.rank, Link.SIGNALS), view.state[State.ROUND] << SIGNAL_BITS | number
    b.return_(view.status_of(Routine.AWAIT_FLAG, view.state.base, flag, goal, peer))
    return b.finish()


def _barrier() -> Function:
    """The plan with no steps."""
    b = Builder("barrier", returns=int64)
    call = record(b, "call")
    for name, dtype in (("send", pointer), ("receive", pointer), ("offset", int64), ("length", int64)):
        b.parameter(name, dtype)
    view = View.of_call(call)
    view.call(Routine.ANNOUNCE, call.base)
    b.return_(view.status_of(Routine.MEET, call.base))
    return b.finish()


def _run() -> Function:
    b = Builder("run", returns=int64)
    call, send, receive = record(b, "call"), b.parameter("send", pointer), b.parameter("receive", pointer)
    view = View.of_call(call)
    state, size, window = view.state, call[CallRecord.BYTES], call[CallRecord.WINDOW]
    with b.if_(_overlap_harms(call, bitcast(send, int64), bitcast(receive, int64))):
        b.return_(Status.UNFIT)
    with exclusively(view) as status:
        with b.if_(not_equal(call[CallRecord.ALGORITHM], 0)):  # a barrier has none
            state[State.ALGORITHM] = call[CallRecord.ALGORITHM]
        state[State.INPUT] = _place(view, send, call[CallRecord.SHARES_INPUT])
        state[State.OUTPUT] = _place(view, receive, call[CallRecord.SHARES_OUTPUT])
        done = b.cell(expr(0), "done")
        with b.forever():
            state[State.ROUND] += 1
            arguments = (call.base, send, receive, done.value, smaller(size - done.value, window))
            status.value = b.call(call.view(pointer)[CallRecord.PLAN], arguments, int64)
            done.value += window
            with b.if_(not_equal(status.value, 0) | (done.value >= size)):
                b.break_()
        with b.if_(equal(status.value, 0)):
            _finish(view, status)
    return b.finish()


def _overlap_harms(call: Array, send: Expr, receive: Expr) -> Expr:
    send_bytes, receive_bytes = call[CallRecord.SEND_BYTES], call[CallRecord.RECEIVE_BYTES]
    overlap = (send < receive + receive_bytes) & (receive < send + send_bytes)
    in_place = equal(send, receive) & not_equal(call[CallRecord.IN_PLACE], 0)
    return overlap & (send_bytes > 0) & (receive_bytes > 0) & ~in_place


def _place(view: View, buffer: Expr, wanted: Expr) -> Expr:
    offset = bitcast(buffer, int64) - view.state[State.MEMORY]
    shared = cast(offset, uint64) < cast(view.state[State.MEMORY_BYTES], uint64)
    return select(shared & not_equal(wanted, 0), offset, STAGED)


def _finish(view: View, status: Cell) -> None:
    b, state = view.state.builder, view.state
    last, workers = state[State.ROUND], state[State.WORKERS]
    view.call(Routine.RAISE_FLAG, state.base, view.port(view.rank).address(Port.FINISHED), last, 0, workers)
    lent = not_equal(state[State.INPUT], STAGED) | not_equal(state[State.OUTPUT], STAGED)
    with b.if_(lent), b.loop(b.index(workers), "peer") as peer:
        flag = view.port(peer).address(Port.FINISHED)
        status.value = view.status_of(Routine.AWAIT_FLAG, state.base, flag, last, peer)
        with b.if_(not_equal(status.value, 0)):
            b.break_()
