"""Divides a model's heads, MLP and vocabulary among workers."""

import itertools
from dataclasses import dataclass

from tensmith.base.errors import InputError
from tensmith.llm.architectures.settings import Settings

BLOCK = 32  # weights that are quantised together


@dataclass(frozen=True)
class Shard:
    """What one worker holds. A key-value head is held by every worker that has one of its query heads."""

    rank: int
    workers: int
    heads: range
    groups: range
    sharers: tuple[int, ...]  # how many of `heads` use each of `groups`
    mlp: range
    vocabulary: range
    expert_mlp: range
    recurrent: range  # of `Recurrence.heads`


def require_enough_to_share(settings: Settings, workers: int) -> None:
    counts = {
        "attention heads": settings.heads,
        "MLP units": min(settings.mlp_width, _expert_width(settings)),
        "tokens": settings.vocabulary,
        "recurrent heads": _recurrent_heads(settings),
    }
    for what, count in counts.items():
        if count < workers:
            raise InputError(
                f"{workers} workers cannot share this model's {count} {what}: use at most {count}"
            )


def shards(settings: Settings, workers: int) -> list[Shard]:
    """The MLP and the vocabulary are cut at multiples of `BLOCK`, if that leaves each worker some."""
    sharing = settings.heads // settings.groups
    parts = zip(
        _split(settings.heads, workers, 1),
        _split(settings.mlp_width, workers, BLOCK),
        _split(settings.vocabulary, workers, BLOCK),
        _split(_expert_width(settings), workers, BLOCK),
        _split(_recurrent_heads(settings), workers, BLOCK),
    )
    found = []
    for rank, (heads, *others) in enumerate(parts):
        groups = range(heads[0] // sharing, heads[-1] // sharing + 1)
        sharers = tuple(sum(head // sharing == group for head in heads) for group in groups)
        found.append(Shard(rank, workers, heads, groups, sharers, *others))
    return found


def _expert_width(settings: Settings) -> int:
    return settings.experts.width if settings.experts else settings.mlp_width


def _recurrent_heads(settings: Settings) -> int:
    return (settings.recurrence or settings).heads


def _split(total: int, parts: int, block: int) -> list[range]:
    unit = block if total >= parts * block else 1
    cuts = [total // unit * part // parts * unit for part in range(parts)]
    return [range(start, stop) for start, stop in itertools.pairwise([*cuts, total])]
