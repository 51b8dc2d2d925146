"""Algorithms for collectives: how they are written, proved right, chosen and run."""

from tensmith.collectives import dsl
from tensmith.collectives.algorithm import Algorithm, AlgorithmBuilder
from tensmith.collectives.collection import AlgorithmCollection, AlgorithmCollectionBuilder
from tensmith.collectives.errors import CollectiveError
from tensmith.collectives.selection import Request, TunedSelector

__all__ = [
    "Algorithm",
    "AlgorithmBuilder",
    "AlgorithmCollection",
    "AlgorithmCollectionBuilder",
    "CollectiveError",
    "Request",
    "TunedSelector",
    "dsl",
]
