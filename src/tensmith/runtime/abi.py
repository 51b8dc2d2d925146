"""The contract between generated code and the host. Saved artifacts rely on it, so it only ever grows.

Every record is an array of 64-bit slots, indexed by one of the enums here. A kernel is

    void kernel(ptr context, ptr arguments, i64 begin, i64 end)

where `arguments` holds the call's buffer addresses and then its sizes. The VM's instructions and the pool's
scheduling are not part of the contract: their code travels in the artifact.
"""

from enum import IntEnum

ALIGNMENT = 64  # of weights, temporaries and scratch; inputs and outputs are aligned to one element
SLOT_BYTES = 8


class Context(IntEnum):
    """What a kernel knows of the thread that runs it."""

    SCRATCH = 0  # address of this thread's scratch, of at least the call's `scratch_bytes`
    ERROR = 1  # address of the run's `Failure` record, which all threads share
    # The rest is used only in a traced run.
    FRAME = 2  # address of the VM's registers
    BUSY_FROM = 3  # when this thread first and last worked on the current call; 0 if it has not
    BUSY_UNTIL = 4


CONTEXT_SLOTS = 16  # keeps what two threads write a pair of cache lines apart


class Failure(IntEnum):
    """A failing kernel swaps CODE from 0 to its code, writes the rest if that succeeded, and finishes."""

    CODE = 0
    VALUE = 1
    LIMIT = 2


class Frame(IntEnum):
    """The first registers of `i64 vm(ptr registers, i64 position)`, which returns a `Status`."""

    # Set by the host.
    PROGRAM = 0  # address of the instructions
    IMAGE = 1  # address of the code image
    WEIGHTS = 2
    ARENA = 3
    ARGUMENTS = 4  # address of room for the arguments of any one call
    CONTEXTS = 5  # address of an array of THREADS addresses of `Context` records
    ERROR = 6  # address of the `Failure` record
    THREADS = 7
    POOL = 8
    LAUNCH = 9  # address of the pool's `launch`
    # Set by the VM.
    POSITION = 10  # where to resume
    DETAIL = 11  # see `Status`
    # Set by the host.
    CLOCK = 12  # address of `clock_gettime`
    TRACE = 13  # address of a `Log` record, or 0


class Log(IntEnum):
    """Where a traced run writes a `Span` for each call that it makes."""

    NEXT = 0  # address of the next record
    END = 1
    TIMER = 2  # address of the image's kernel that times another
    PAUSES = 3  # whether to return CALL_STARTS and CALL_ENDED
    # Set by the VM.
    KERNEL = 4
    ANNOUNCED = 5


class Span(IntEnum):
    """One call. Times are nanoseconds of `CLOCK_MONOTONIC`."""

    CALL = 0
    START = 1
    END = 2
    THREADS = 3
    BUSY = 4  # BUSY_FROM and BUSY_UNTIL for each of THREADS


FRAME_SLOTS = 32  # a program's own registers start here


class Status(IntEnum):
    """Why the VM returned to the host."""

    DONE = 0
    NEEDS_MEMORY = 1  # the sizes are known: supply the arena, the scratch and the outputs, and resume
    NEEDS_WORKERS = 2  # start the pool's workers or lower THREADS, and resume
    CHECK_FAILED = 3  # DETAIL is the check's index
    KERNEL_FAILED = 4  # DETAIL is the call's index
    OVERFLOW = 5  # DETAIL is the register whose value does not fit
    LOG_FULL = 6  # supply room for DETAIL more bytes of the log, and resume
    CALL_STARTS = 7  # DETAIL is the call's index; resume
    CALL_ENDED = 8


class Pool(IntEnum):
    """The host's part of the pool's header. The rest of the pool's memory starts as zeros.

    The pool's image has three functions:

        i64 launch(ptr pool, ptr kernel, ptr contexts, ptr arguments, i64 tasks, i64 threads)
        ptr work(ptr seat)
        void stop(ptr pool)

    `launch` returns 0, having run nothing, if `threads` exceeds THREADS. `work` is a worker's start routine.
    `stop` waits for the running launch, tells the workers to exit, and sets THREADS to 1. The host joins
    them, and clears STOPPING before it starts any more.
    """

    THREADS = 0  # the workers that have started, plus one for the caller
    STOPPING = 1
    SEM_WAIT = 2  # this and the following are addresses of the C library's functions
    SEM_POST = 3
    SCHED_YIELD = 4
    CLOCK_GETTIME = 5


class Seat(IntEnum):
    """The host's part of a thread's record. Seats follow the pool's header, and seat 0 is the caller's."""

    POOL = 0
    INDEX = 1
    SEMAPHORE = 4  # a `sem_t`, for which four slots are enough


POOL_HEADER_SLOTS = 128
SEAT_SLOTS = 32
MAX_THREADS = 1024
