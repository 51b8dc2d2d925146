"""Runs a function on each rank of a host, in threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tensmith.collectives import AlgorithmCollection, AlgorithmCollectionBuilder
from tensmith.collectives.communicator import Communicator
from tensmith.collectives.memory import SharedMemory


def on_ranks(
    workers: int, body: Callable[[Communicator], Any], collection: AlgorithmCollection | None = None
) -> list[Any]:
    memory = SharedMemory.create(workers)
    failures: list[BaseException] = []

    def run(rank: int) -> Any:
        communicator = Communicator(memory, rank, collection)
        try:
            return body(communicator)
        except BaseException as error:
            failures.append(error)
            memory.abort()
        finally:
            communicator.close()

    try:
        with ThreadPoolExecutor(workers) as pool:
            results = list(pool.map(run, range(workers)))
    finally:
        memory.close()
    if failures:
        raise failures[0]
    return results


def always(algorithm: Any) -> AlgorithmCollection:
    """A collection that runs `algorithm`, given as itself or by name, for its collective."""
    builder = AlgorithmCollectionBuilder()
    name = algorithm if isinstance(algorithm, str) else algorithm.name
    if not isinstance(algorithm, str):
        builder.add_algorithm_builder(algorithm)
    builder.set_algorithm_selector(lambda algorithms, request: algorithms.get(name))
    try:
        return builder.build()
    finally:
        AlgorithmCollectionBuilder.reset()
