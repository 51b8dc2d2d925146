"""Send and receive, through a ring of bytes for each ordered pair of ranks.

A message is a label, with its description and size, and then its data. Both are padded to whole cache lines.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tensmith.base.dtypes import int64, pointer
from tensmith.collectives.layout import (
    CHUNK_ALIGNMENT,
    LINK_SLOTS,
    MAIL_BYTES,
    Link,
    Port,
    Routine,
    State,
    Status,
)
from tensmith.collectives.native.rounds import exclusively
from tensmith.collectives.native.view import View, record
from tensmith.ir.expr.scalar import Expr, Operand, advance, equal, expr, not_equal, smaller
from tensmith.ir.loop.builder import Array, Builder, Cell
from tensmith.ir.loop.nodes import Function

_PIECE_BYTES = 64 << 10  # the receiver copies one piece while the sender copies the next


def mail_functions() -> tuple[Function, ...]:
    return _send(), _receive()


def _parameters(b: Builder) -> tuple[View, Expr, Expr, Expr, Expr]:
    view, peer, description = View(record(b, "state")), b.parameter("peer", int64), b.parameter("what", int64)
    return view, peer, description, b.parameter("data", pointer), b.parameter("bytes", int64)


def _send() -> Function:
    b = Builder("send", returns=int64)
    view, peer, description, data, size = _parameters(b)
    with exclusively(view) as status:
        with _pieces(view, peer, CHUNK_ALIGNMENT, status, sending=True) as (label, _, _):
            label[0], label[1] = description, size
        with _pieces(view, peer, size, status, sending=True) as (ring, done, length):
            view.copy(ring.base, advance(data, done), length)
    return b.finish()


def _receive() -> Function:
    """A message of another type or size is dropped whole, which keeps the ring usable."""
    b = Builder("receive", returns=int64)
    view, peer, description, data, size = _parameters(b)
    state = view.state
    with exclusively(view) as status:
        with _pieces(view, peer, CHUNK_ALIGNMENT, status, sending=False) as (label, _, _):
            state[State.OTHER_DESCRIPTION], state[State.OTHER_BYTES] = label[0], label[1]
        state[State.OTHER_RANK], sent = peer, state[State.OTHER_BYTES]
        fits = equal(state[State.OTHER_DESCRIPTION], description) & equal(sent, size)
        with _pieces(view, peer, sent, status, sending=False) as (ring, done, length), b.if_(fits):
            view.copy(advance(data, done), ring.base, length)
        with b.if_(~fits & equal(status.value, 0)):
            status.value = Status.MISMATCH
    return b.finish()


@contextmanager
def _pieces(
    view: View, peer: Expr, size: Operand, status: Cell, *, sending: bool
) -> Iterator[tuple[Array, Expr, Expr]]:
    """Loop over the next `size` bytes of the ring: each piece's place, the bytes before it, its length."""
    b, state, me = view.state.builder, view.state, view.rank
    own, other = (Link.POSTED, Link.TAKEN) if sending else (Link.TAKEN, Link.POSTED)
    progress, done = b.array(view.link(me, peer, own), int64), b.cell(expr(0), "done")
    sender, receiver = (me, peer) if sending else (peer, me)
    rings = view.port(sender).address(state[State.WORKERS] * LINK_SLOTS + Port.LINKS)
    with b.forever():
        with b.if_((done.value >= size) | not_equal(status.value, 0)):
            b.break_()
        position = progress[0]
        length = b.let(smaller(expr(size) - done.value, _PIECE_BYTES - position % _PIECE_BYTES))
        end = b.let(position + length + (CHUNK_ALIGNMENT - 1) & -CHUNK_ALIGNMENT)
        goal = end - MAIL_BYTES if sending else end
        status.value = view.status_of(Routine.AWAIT_FLAG, state.base, view.link(peer, me, other), goal, peer)
        with b.if_(equal(status.value, 0)):
            place = advance(rings, receiver * MAIL_BYTES + position % MAIL_BYTES)
            yield b.array(place, int64), done.value, length
            view.call(Routine.RAISE_FLAG, state.base, progress.base, end, peer, peer + 1)
            done.value += length
