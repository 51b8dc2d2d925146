"""Sets two profiles side by side, matching calls by the source nodes that they compute."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tensmith.base.numbers import checked_count
from tensmith.base.text import printable
from tensmith.profiling.records import Call, Profile, ratio
from tensmith.profiling.text import OUTSIDE, aligned, csv_text, machine_text, nodes_text, time_text


@dataclass(frozen=True)
class Change:
    """The calls that compute the same nodes in each profile. Where one has none, its time is 0."""

    name: str
    nodes: tuple[str, ...]
    before_us: float
    after_us: float


class Comparison:
    """What changed from `before` to `after`. `changes` has the largest difference first."""

    def __init__(self, before: Profile, after: Profile) -> None:
        self.before, self.after = before, after
        self.speed_up = ratio(before.total_us, after.total_us)
        changes = [_change(*pair) for pair in _matched(before.calls, after.calls)]
        changes.append(Change(OUTSIDE, (), before.outside_us, after.outside_us))
        self.changes = tuple(sorted(changes, key=lambda each: -abs(each.after_us - each.before_us)))

    def table(self, *, limit: int | None = None) -> str:
        """A table for a terminal, of at most `limit` changes."""
        shown = list(self.changes[: None if limit is None else checked_count(limit, "limit", least=0)])
        if rest := self.changes[len(shown) :]:
            times = sum(each.before_us for each in rest), sum(each.after_us for each in rest)
            shown.append(Change(f"({len(rest)} more)", (), *times))
        shown.append(Change("(total)", (), self.before.total_us, self.after.total_us))
        rows = [["Call", "Before us", "After us", "Change us", "Speed-up", "Nodes"], *map(_row, shown)]
        headings = (
            printable(f"{side} {each.name}, {time_text(each.total_us)} on {machine_text(each)}")
            for side, each in (("Before:", self.before), ("After: ", self.after))
        )
        return "\n".join([*headings, "", *aligned(rows, (0, -1))])

    def csv(self) -> str:
        rows = ((each.name, " | ".join(each.nodes), each.before_us, each.after_us) for each in self.changes)
        return csv_text([("name", "nodes", "before_us", "after_us"), *rows])

    def __repr__(self) -> str:
        return self.table()


def _row(change: Change) -> list[str]:
    before, after = change.before_us, change.after_us
    speed_up = f"{before / after:.2f}x" if before and after else "new" if after else "gone"
    times = f"{before:,.1f}", f"{after:,.1f}", f"{after - before:+,.1f}"
    return [change.name, *times, speed_up, nodes_text(change.nodes)]


def _change(before: Sequence[Call], after: Sequence[Call]) -> Change:
    names = (" + ".join(dict.fromkeys(call.name for call in calls)) for calls in (before, after) if calls)
    return Change(
        " -> ".join(dict.fromkeys(names)),
        tuple(dict.fromkeys(node for call in (*before, *after) for node in call.nodes)),
        sum(call.duration_us for call in before),
        sum(call.duration_us for call in after),
    )


def _matched(before: Sequence[Call], after: Sequence[Call]) -> list[tuple[list[Call], list[Call]]]:
    """Pair calls with equal nodes. Of the rest, which were fused differently, join those that share any."""
    sides = [_by_identity(before), _by_identity(after)]
    paired = sides[0].keys() & sides[1].keys()
    leaders: dict[Hashable, Hashable] = {}

    def leader(key: Hashable) -> Hashable:
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = key = leaders[above]
        return key

    for side in sides:
        for key in side.keys() - paired:
            for node in side[key].nodes:
                leaders[leader(node)] = leader(key)
    groups: dict[Hashable, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
    for which, side in enumerate(sides):
        for key, call in side.items():
            groups[leader(key)][which].append(call)
    return list(groups.values())


def _by_identity(calls: Sequence[Call]) -> dict[Hashable, Call]:
    seen: Counter[Hashable] = Counter()
    identified: dict[Hashable, Call] = {}
    for call in calls:
        identity = frozenset(call.nodes) or call.name
        seen[identity] += 1
        identified[identity, seen[identity]] = call
    return identified
