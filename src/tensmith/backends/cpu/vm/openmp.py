"""A launch that borrows OpenMP's threads, for a process whose other library keeps those spinning.

Two pools that take turns would fight: each one's idle workers spin on the cores that the other needs. As in
the pool, each thread starts on a contiguous range of the tasks, and then helps with the others' ranges.
"""

from enum import IntEnum

from tensmith.base.dtypes import int32, int64, pointer
from tensmith.ir.expr.scalar import cast, equal, expr, larger, smaller
from tensmith.ir.loop.builder import Builder
from tensmith.ir.loop.nodes import Function

_MOST_RANGES = 64  # they are on the stack. More threads share them
_RANGE_SLOTS = 16  # CPUs fetch cache lines in pairs
_CLAIM_DIVISOR = 3
_CLAIMS_PER_RANGE = 32


class Team(IntEnum):
    """What takes the pool's place in the VM's registers. All are addresses."""

    PARALLEL = 0  # `GOMP_parallel`, or 0 to use the pool
    THREAD_NUMBER = 1
    MAX_THREADS = 2
    WORK = 3
    POOL = 4  # serves a launch that wants more threads than OpenMP has
    POOL_LAUNCH = 5


class _Job(IntEnum):
    THREAD_NUMBER = 0
    KERNEL = 1
    CONTEXTS = 2
    ARGUMENTS = 3
    THREADS = 4
    LEAST_CLAIM = 5


def openmp_functions() -> tuple[Function, Function]:
    return _launch(), _work()


def _launch() -> Function:
    b = Builder("launch", returns=int64)
    address = b.parameter("team", pointer)
    kernel, contexts, arguments = (b.parameter(name, pointer) for name in ("kernel", "contexts", "arguments"))
    tasks, threads = b.parameter("tasks", int64), b.parameter("threads", int64)
    team = b.array(address, pointer)
    available = cast(b.call(team[Team.MAX_THREADS], (), int32), int64)
    with b.if_((available < threads) | equal(team.view(int64)[Team.PARALLEL], 0)):
        passed = (team[Team.POOL], kernel, contexts, arguments, tasks, threads)
        b.return_(b.call(team[Team.POOL_LAUNCH], passed, int64))

    job, ranges = b.allocate(int64, (1 + _MOST_RANGES) * _RANGE_SLOTS, "job"), smaller(threads, _MOST_RANGES)
    addresses = job.view(pointer)
    addresses[_Job.THREAD_NUMBER], addresses[_Job.KERNEL] = team[Team.THREAD_NUMBER], kernel
    addresses[_Job.CONTEXTS], addresses[_Job.ARGUMENTS] = contexts, arguments
    job[_Job.THREADS], job[_Job.LEAST_CLAIM] = threads, larger(tasks / (threads * _CLAIMS_PER_RANGE), 1)
    with b.loop(b.index(ranges), "range") as number:
        for side in (0, 1):  # its next task, and its end
            edge = expr(number + side)
            job[(1 + number) * _RANGE_SLOTS + side] = tasks / ranges * edge + smaller(tasks % ranges, edge)
    # The whole team is asked for, since libgomp would end the threads that a smaller one left out.
    b.call(team[Team.PARALLEL], (team[Team.WORK], job.base, expr(0, int32), expr(0, int32)))
    b.return_(1)
    return b.finish()


def _work() -> Function:
    b = Builder("work")
    job = b.array(b.parameter("job", pointer), int64)
    addresses, threads = job.view(pointer), job[_Job.THREADS]
    me, ranges = cast(b.call(addresses[_Job.THREAD_NUMBER], (), int32), int64), smaller(threads, _MOST_RANGES)
    with b.if_(me < threads), b.loop(b.index(ranges), "step") as step, b.forever():
        bounds = job.shifted((1 + (me + step) % ranges) * _RANGE_SLOTS)
        first, end = bounds.load(0, ordering="monotonic"), bounds[1]
        with b.if_(first >= end):
            b.break_()
        stop = b.let(smaller(first + larger((end - first) / _CLAIM_DIVISOR, job[_Job.LEAST_CLAIM]), end))
        with b.if_(equal(bounds.atomic("compare_exchange", 0, stop, "monotonic", expected=first), first)):
            context = b.array(addresses[_Job.CONTEXTS], pointer)[me]
            b.call(addresses[_Job.KERNEL], (context, addresses[_Job.ARGUMENTS], first, stop))
    return b.finish()
