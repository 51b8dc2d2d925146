"""A rank's `State`, as generated code sees it."""

from dataclasses import dataclass

from tensmith.base.dtypes import int64, pointer
from tensmith.collectives.layout import LINE, LINK_SLOTS, CallRecord, Host, Link, Member, Port, Routine, State
from tensmith.ir.expr.scalar import Expr, Operand, expr, not_equal
from tensmith.ir.loop.builder import Array, Builder


def record(b: Builder, name: str) -> Array:
    """A parameter that points to slots."""
    return b.array(b.parameter(name, pointer), int64)


def follow(slots: Array, slot: Operand) -> Array:
    """The slots that a slot points to."""
    return slots.builder.array(slots.view(pointer)[slot], int64)


@dataclass(frozen=True)
class View:
    state: Array

    @staticmethod
    def of_call(call: Array) -> "View":
        return View(follow(call, CallRecord.STATE))

    @property
    def host(self) -> Array:
        return follow(self.state, State.MEMORY)

    @property
    def rank(self) -> Expr:
        return self.state[State.RANK]

    def member(self, rank: Operand) -> Array:
        return self.state.shifted(expr(rank) * len(Member) + State.MEMBERS)

    def port(self, rank: Operand) -> Array:
        return follow(self.member(rank), Member.PORT)

    def header(self, rank: Operand) -> Array:
        return self.port(rank).shifted((self.state[State.ROUND] & 1) * LINE + Port.HEADERS)

    def link(self, writer: Operand, reader: Operand, field: Link) -> Expr:
        return self.port(writer).address(expr(reader) * LINK_SLOTS + (Port.LINKS + field))

    def waiter(self, worker: Operand) -> Array:
        return self.host.shifted(expr(worker) * LINE + Host.WAITERS)

    def call(self, routine: Routine, *arguments: Operand) -> None:
        self.state.builder.call(self.state.view(pointer)[routine], arguments)

    def copy(self, target: Expr, source: Expr, size: Expr) -> None:
        self.call(Routine.COPY, self.state.base, target, source, size)

    def status_of(self, routine: Routine, *arguments: Operand) -> Expr:
        return self.state.builder.call(self.state.view(pointer)[routine], arguments, int64)

    def attempt(self, routine: Routine, *arguments: Operand) -> None:
        """Call it, and return its status if it fails."""
        status = self.status_of(routine, *arguments)
        with self.state.builder.if_(not_equal(status, 0)):
            self.state.builder.return_(status)
