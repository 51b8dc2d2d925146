"""Races float32 allreduce against MPICH: `python -m benchmarks.collectives`.

Both run in the same two workers of an `MpiSession`, in alternating bursts of calls from Python. A burst's
time is the slower worker's, and the figure is the median burst. It exits with 1 if a target is missed.
"""

import statistics
import sys
import time

import numpy as np

from tensmith.distributed import MpiSession, current_worker

SIZES = (1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)
ROUNDS = 9
BYTES_PER_BURST, MAX_CALLS_PER_BURST = 32 << 20, 2000


def race(size: int) -> list[float]:
    """Microseconds for MPICH, for session tensors and for plain arrays."""
    from mpi4py import MPI

    worker, count = current_worker(), size // 4
    plain = np.empty(count, np.float32), np.empty(count, np.float32)
    shared = worker.empty(count, "float32"), worker.empty(count, "float32")
    values = np.random.default_rng(0).standard_normal((worker.size, count), np.float32)
    plain[0][:] = shared[0][:] = values[worker.rank]
    contestants = (MPI.COMM_WORLD.Allreduce, plain), (worker.allreduce, shared), (worker.allreduce, plain)
    calls = min(max(BYTES_PER_BURST // size, 2), MAX_CALLS_PER_BURST)
    times = np.empty((ROUNDS, len(contestants)))
    for turn, index in np.ndindex(times.shape):
        allreduce, (send, receive) = contestants[index]
        receive[:] = 0
        allreduce(send, receive)
        assert np.array_equal(receive, values.sum(0))
        worker.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            allreduce(send, receive)
        times[turn, index] = (time.perf_counter() - start) / calls * 1e6
    worker.allreduce(times, times, "max")
    return np.median(times, 0).tolist()


def main() -> int:
    with MpiSession(2) as session:
        rows = [session.call(race, size).value() for size in SIZES]
    print(f"{'KiB':>6} {'MPICH us':>10} {'session tensors':>22} {'plain arrays':>22}")
    for size, (rival, *ours) in zip(SIZES, rows):
        print(f"{size >> 10:6} {rival:10.1f}", *(f"{time:11.1f} us {rival / time:6.2f}x" for time in ours))
    shared, plain = ([row[0] / row[column] for row in rows] for column in (1, 2))
    means = statistics.geometric_mean(shared), statistics.geometric_mean(plain)
    print(f"{'geometric mean':17}", *(f"{mean:21.2f}x" for mean in means))
    return int(means[0] < 2 or min(shared) < 1 or means[1] < 1)


if __name__ == "__main__":
    sys.exit(main())
