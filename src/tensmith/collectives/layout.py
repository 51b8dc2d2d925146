"""The records that Python and the generated code share. Each is an array of 64-bit slots.

A host's shared memory is a `Host` header, a `Waiter` for each worker, and then a region for each worker,
which only that worker allocates from. Each member of a group has a *port* there, which only it writes.
"""

from enum import IntEnum

LINE = 16  # slots between values with different readers, since CPUs fetch cache lines in pairs
CHUNK_ALIGNMENT = 64
SCRATCH_BYTES = 4 << 20
MIN_SCRATCH_BYTES = 1024
MAIL_BYTES = 1 << 20  # of the ring that carries one rank's sends to one peer
STAGED = -1  # in place of an offset in shared memory
SIGNAL_BITS = 20  # a flag holds the round above the number of signals sent in it
DTYPE_WORD_SLOT = object.__basicsize__ // 8 + 1  # of a NumPy dtype: its kind, byte order and number


class Status(IntEnum):
    DONE = 0
    UNFIT = 1  # the arrays are not what the call was prepared for, and nothing was done
    BUSY = 2  # another thread is in a call
    MISMATCH = 3
    ABORTED = 4
    DEADLOCK = 5


class Host(IntEnum):
    WORKERS = 0
    REGION_BYTES = 1
    CROWDED = 2  # whether workers outnumber cores
    FAULT = 3  # zero, or the status with which every call ends
    WAITERS = LINE


class Waiter(IntEnum):
    """What a worker sleeps on. Other workers read it to find cycles of waits."""

    FUTEX_WORD = 0  # zero, or one more than the worker whose flag is awaited
    SERIAL = 8  # odd while the following describe a wait in progress
    FLAG = 9  # an offset in shared memory
    GOAL = 10
    WRITER = 11


class Port(IntEnum):
    HEADERS = 0  # a `RoundHeader` for even rounds, and one for odd
    FINISHED = 2 * LINE  # the round with which the latest call ended
    LINKS = 3 * LINE  # a `Link` for each peer, followed by a ring for each peer


class RoundHeader(IntEnum):
    """What a rank tells the others as it starts a round."""

    ROUND = 0
    DESCRIPTION = 1
    BYTES = 2
    DIGEST = 3
    INPUT = 4  # an offset in shared memory, or STAGED
    OUTPUT = 5


class Link(IntEnum):
    SIGNALS = 0
    POSTED = LINE  # bytes ever put in the ring to the peer
    TAKEN = LINE + 8  # bytes ever taken from the peer's ring


LINK_SLOTS = 2 * LINE


class Routine(IntEnum):
    """Addresses at the start of a `State`: of generated functions, the C library's and Python's."""

    AWAIT_FLAG = 0
    RAISE_FLAG = 1
    ANNOUNCE = 2
    MEET = 3
    SIGNAL = 4
    WAIT = 5
    RUN = 6
    COPY = 7
    SEND = 8
    RECEIVE = 9
    memcpy = 10
    memset = 11
    syscall = 12
    sched_yield = 13
    PyEval_SaveThread = 14
    PyEval_RestoreThread = 15
    PyLong_FromLong = 16


class State(IntEnum):
    """One rank's private view of one group."""

    MEMORY = 17
    MEMORY_BYTES = 18
    RANK = 19
    WORKERS = 20
    SCRATCH_HALF = 21  # even rounds use the first half of the scratch, and odd rounds the second
    FUTEX = 22  # the system call's number
    ARRAY_TYPE = 23  # the address of numpy.ndarray
    TABLE = 24  # the address of the `Entry` records
    BUSY = 25
    CALLERS = 26  # threads inside the built-in function, counted while they hold the GIL
    ROUND = 27
    INPUT = 28  # as in this round's `RoundHeader`
    OUTPUT = 29
    ALGORITHM = 30  # the latest call's
    OTHER_RANK = 31  # after a mismatch: a peer that differs, and what it called
    OTHER_DESCRIPTION = 32
    OTHER_BYTES = 33
    ACTION = 34  # a compiled program's latest, and what it called
    OWN_DESCRIPTION = 35
    OWN_BYTES = 36
    MEMBERS = 37  # a `Member` for each rank


class Member(IntEnum):
    PORT = 0
    SCRATCH = 1
    WORKER = 2  # its number on the host


class CallRecord(IntEnum):
    """A collective, prepared for one size and type."""

    STATE = 0
    PLAN = 1  # `i64 plan(ptr call, ptr send, ptr receive, i64 offset, i64 length)` runs one round
    KERNEL = 2
    DESCRIPTION = 3  # the collective, type, reduction and root
    BYTES = 4  # of a block
    DIGEST = 5  # the plan and the window
    WINDOW = 6  # the bytes of each block that one round handles
    ROOT = 7
    ALGORITHM = 8
    SEND_BYTES = 9  # negative where this rank has no such buffer
    RECEIVE_BYTES = 10
    SHARES_INPUT = 11  # whether peers are to use the buffer itself, if it is in shared memory
    SHARES_OUTPUT = 12
    IN_PLACE = 13
    ITEMSIZE = 14
    DTYPE_WORD = 15


class Action(IntEnum):
    """What a compiled program asks of the host. Saved programs hold these numbers.

    The operands are an order (action, description and bytes of an element), a root or peer, and a tensor.
    """

    COLLECTIVE = 0
    SEND = 1
    RECEIVE = 2
    RANK = 3
    COUNT = 4


class Entry(IntEnum):
    """A call that a compiled program has made before, in a hash table with linear probing."""

    CALL = 0  # zero in an empty entry
    DESCRIPTION = 1
    ROOT = 2
    OPERAND_ELEMENTS = 3
    RESULT_ELEMENTS = 4


TABLE_ENTRIES = 1021  # a prime, since sizes are often multiples of a power of two


def flag_bytes(workers: int) -> int:
    """The part of a port before its rings."""
    return 8 * (Port.LINKS + workers * LINK_SLOTS)


def port_bytes(workers: int) -> int:
    return flag_bytes(workers) + workers * MAIL_BYTES
