"""Flags, which only grow and have one writer each, and waits for them: spin, then yield, then sleep.

A sleeper describes its wait in its `Waiter`. Each time its sleep runs out, it follows who waits for whom,
and if that leads back to itself, it ends everyone's calls with DEADLOCK.
"""

from tensmith.base.dtypes import int32, int64
from tensmith.collectives.layout import Host, Member, Routine, State, Status, Waiter
from tensmith.collectives.memory import FUTEX_WAIT, FUTEX_WAKE
from tensmith.collectives.native.view import View, record
from tensmith.ir.expr.scalar import Expr, advance, bitcast, cast, equal, expr, not_equal, select
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ir.loop.nodes import Function

# With a core each, about a millisecond passes before a sleep. Otherwise the peer needs this very core.
_SPINS, _YIELDS, _CROWDED_YIELDS = 1000, 2000, 16
_SLEEP_NANOSECONDS = 100_000_000


def raise_flag() -> Function:
    """Publish all earlier writes. Sequential consistency keeps a reader from falling asleep unnoticed."""
    b = Builder("raise_flag")
    view, flag, value = View(record(b, "state")), record(b, "flag"), b.parameter("value", int64)
    first, end = b.parameter("first_reader", int64), b.parameter("end_reader", int64)
    flag.store(0, value, ordering="seq_cst")
    me = view.member(view.rank)[Member.WORKER]
    with b.loop(b.index(end), "reader", begin=b.index(first)) as reader:
        word = view.waiter(view.member(reader)[Member.WORKER]).shifted(Waiter.FUTEX_WORD).view(int32)
        with b.if_(equal(word.load(0, ordering="seq_cst"), cast(me + 1, int32))):
            word.store(0, 0, ordering="seq_cst")
            view.call(Routine.syscall, view.state[State.FUTEX], word.base, FUTEX_WAKE, 1)
    return b.finish()


def await_flag() -> Function:
    b = Builder("await_flag", returns=int64)
    view, flag = View(record(b, "state")), record(b, "flag")
    goal, writer = b.parameter("goal", int64), b.parameter("writer", int64)
    crowded = not_equal(view.host[Host.CROWDED], 0)
    spins, yields = select(crowded, 0, _SPINS), select(crowded, _CROWDED_YIELDS, _YIELDS)
    with b.loop(b.index(spins + yields), "turn") as turn:
        with b.if_(flag.load(0, ordering="acquire") >= goal):
            b.return_(Status.DONE)
        with b.if_(expr(turn) < spins):
            b.pause()
        with b.else_():
            view.call(Routine.sched_yield)
    b.return_(_sleep(view, flag, goal, view.member(writer)[Member.WORKER]))
    return b.finish()


def _sleep(view: View, flag: Array, goal: Expr, writer: Expr) -> Expr:
    b, host, me = view.state.builder, view.host, view.member(view.rank)[Member.WORKER]
    waiter, status = view.waiter(me), b.cell(expr(Status.DONE), "status")
    word, timeout = waiter.shifted(Waiter.FUTEX_WORD).view(int32), b.allocate(int64, 2, "timeout")
    timeout[0], timeout[1] = 0, _SLEEP_NANOSECONDS
    offset = bitcast(flag.base, int64) - bitcast(host.base, int64)
    for slot, value in ((Waiter.FLAG, offset), (Waiter.GOAL, goal), (Waiter.WRITER, writer)):
        waiter.store(slot, value, ordering="seq_cst")
    waiter.atomic("add", Waiter.SERIAL, 1, "seq_cst")
    with b.forever():
        word.store(0, cast(writer + 1, int32), ordering="seq_cst")
        with b.if_(flag.load(0, ordering="seq_cst") >= goal):
            b.break_()
        status.value = host.load(Host.FAULT, ordering="seq_cst")
        with b.if_(not_equal(status.value, 0)):
            b.break_()
        futex = view.state[State.FUTEX]
        with b.if_(
            view.status_of(Routine.syscall, futex, word.base, FUTEX_WAIT, writer + 1, timeout.base) < 0
        ):
            # Only if no wait changed between two walks were they all stuck at one moment.
            first, second = _cycle(view, me), _cycle(view, me)
            with b.if_((first > 0) & equal(first, second)):
                host.atomic("compare_exchange", Host.FAULT, Status.DEADLOCK, "seq_cst", expected=0)
    word.store(0, 0, ordering="seq_cst")
    waiter.atomic("add", Waiter.SERIAL, 1, "seq_cst")
    return status.value


def _cycle(view: View, me: Expr) -> Expr:
    """The sum of the serials on a cycle of unmet waits through `me`, or zero if there is none."""
    b, host = view.state.builder, view.host
    worker, total, found = b.cell(me, "worker"), b.cell(expr(0), "total"), b.cell(expr(0), "found")
    with b.loop(b.index(host[Host.WORKERS]), "hop"):
        waiter = view.waiter(worker.value)
        slots = (Waiter.SERIAL, Waiter.FLAG, Waiter.GOAL, Waiter.WRITER)
        serial, offset, goal, writer = (waiter.load(slot, ordering="seq_cst") for slot in slots)
        met = b.array(advance(host.base, offset), int64).load(0, ordering="seq_cst") >= goal
        with b.if_(
            met | equal(serial & 1, 0) | not_equal(waiter.load(Waiter.SERIAL, ordering="seq_cst"), serial)
        ):
            b.break_()
        total.value += serial
        worker.value = writer
        with b.if_(equal(writer, me)):
            found.value = total.value
            b.break_()
    return found.value
