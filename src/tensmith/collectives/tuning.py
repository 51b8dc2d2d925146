"""Measures which allreduce is fastest at each size."""

import math
import time
from collections.abc import Mapping, Sequence

import numpy as np

from tensmith.collectives.collection import AlgorithmCollection
from tensmith.collectives.communicator import Array, Communicator
from tensmith.collectives.selection import Crossover

SMALLEST_BYTES = 256

_ROUNDS = 5
_BYTES_PER_BURST = 2 << 20
_MAX_CALLS_PER_BURST = 100
_SWITCH_COST = math.log(1.1)  # a smaller gain, summed over the sizes, is taken for noise


def measure(communicator: Communicator, size: int) -> dict[str, float]:
    """Each allreduce's microseconds for `size` bytes of float32, on the slowest rank. All ranks call it.

    A selector cannot tell session tensors from plain arrays, so this is the mean of the two.
    """
    original, shape = communicator.collection, (2, size // 4)
    names = [item.name for item in original if item.collective == "allreduce"]
    pairs = communicator.empty(shape, np.float32), np.empty(shape, np.float32)
    for pair in pairs:
        pair[...] = 1
    times = np.empty((_ROUNDS, len(names)))
    for turn, index in np.ndindex(times.shape):
        communicator.use(_only(original, names[index]))
        times[turn, index] = np.mean([_burst(communicator, *pair) for pair in pairs])
    communicator.use(original)
    communicator.allreduce(times, times, "max")
    return dict(zip(names, np.median(times, 0).tolist()))


def crossovers(workers: int, times: Mapping[int, Mapping[str, float]]) -> list[Crossover]:
    """The series of algorithms, by rising size, whose times have the least product after paying to switch."""
    sizes = sorted(times)
    best: dict[str, tuple[float, Sequence[Crossover]]] = {
        name: (0.0, [Crossover("allreduce", workers, 0, name)]) for name in times[sizes[0]]
    }
    for size in sizes:
        lowest, leading = min(best.values(), key=lambda entry: entry[0])
        for name, (cost, series) in best.items():
            if lowest + _SWITCH_COST < cost:
                cost, series = lowest + _SWITCH_COST, [*leading, Crossover("allreduce", workers, size, name)]
            best[name] = cost + math.log(times[size][name]), series
    return list(min(best.values(), key=lambda entry: entry[0])[1])


def _only(collection: AlgorithmCollection, name: str) -> AlgorithmCollection:
    return AlgorithmCollection(collection, [lambda algorithms, request: algorithms.get(name)])


def _burst(communicator: Communicator, send: Array, receive: Array) -> float:
    calls = min(max(_BYTES_PER_BURST // send.nbytes, 1), _MAX_CALLS_PER_BURST)
    for _ in range(2):  # each half of the scratch
        communicator.allreduce(send, receive)
    start = time.perf_counter()
    for _ in range(calls):
        communicator.allreduce(send, receive)
    return (time.perf_counter() - start) / calls * 1e6
