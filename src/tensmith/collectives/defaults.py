"""The algorithms that come with Tensmith."""

from collections.abc import Sequence
from functools import partial

from tensmith.collectives.dsl import Rank, algorithm
from tensmith.collectives.kinds import KINDS, Kind

_RING_LANES = 2  # a rank works on one lane while its neighbour takes up the other


def _one_shot(ranks: Sequence[Rank]) -> None:
    """One exchange, after which every rank reduces everything. No rank waits for its data to be read."""
    for rank in ranks:
        rank.copy(rank.scratch[0], rank.input[0])
        rank.signal(*rank.peers)
        rank.wait(*rank.peers)
        rank.reduce(rank.output[0], [owner.scratch[0] for owner in ranks])


def _reduce_scatter_allgather(ranks: Sequence[Rank]) -> None:
    """Each rank reduces one chunk, and collects the others."""
    for rank in ranks:
        rank.reduce(rank.output[rank.index], [owner.input[rank.index] for owner in ranks])
        rank.signal(*rank.peers)
        for peer in rank.peers:
            rank.wait(peer)
            rank.copy(rank.output[peer.index], peer.output[peer.index])


def _ring(ranks: Sequence[Rank]) -> None:
    """Chunks go round once to gather contributions and once to be copied. Ranks read only a neighbour."""
    count = len(ranks)
    last = 2 * count - 2
    for rank in ranks:
        before, after = ranks[rank.index - 1], ranks[(rank.index + 1) % count]
        for hop in range(min(1, last), last + 1):
            for lane in range(_RING_LANES):
                chunk = (rank.index - hop) % count * _RING_LANES + lane
                if hop > 1:
                    rank.wait(before)
                arriving = before.output[chunk] if hop > 1 else before.input[chunk]
                rank.reduce(rank.output[chunk], [arriving, rank.input[chunk]][: 1 + (0 < hop < count)])
                if hop < last:
                    rank.signal(after)


def _direct(kind: Kind, ranks: Sequence[Rank]) -> None:
    """Each rank reads what it needs straight from the inputs."""
    for rank in ranks:
        blocks = kind.blocks("output", rank.index, len(ranks))
        for block in ((rank.index + turn) % blocks for turn in range(blocks)):
            owners, source = kind.contributions(rank.index, block, len(ranks))
            rank.reduce(rank.output[block], [ranks[owner].input[source] for owner in owners])


def _chunk_each(workers: int) -> int:
    return workers


def _lanes_each(workers: int) -> int:
    return workers * _RING_LANES


DEFAULTS = (
    algorithm("allreduce", name="one_shot")(_one_shot),
    algorithm("allreduce", name="reduce_scatter_allgather", chunks=_chunk_each)(_reduce_scatter_allgather),
    algorithm("allreduce", name="ring", chunks=_lanes_each)(_ring),
    *(algorithm(kind, name="direct")(partial(_direct, KINDS[kind])) for kind in KINDS if kind != "allreduce"),
)
