"""Finds the first node that diverges: alone, or only once it is optimised together with others."""

from collections.abc import Iterable, Sequence

from tensmith.tools.dissection import Dissection, Step
from tensmith.tools.excerpts import Excerpts, Finding

Group = frozenset[Step]


def kernel_groups(model: Dissection, kernels: Iterable[Sequence[str]]) -> list[Group]:
    """The nodes behind each kernel, with those before it that a pass removed, and so no kernel computes."""
    by_name: dict[str, set[Step]] = {}
    for step in model.steps:
        by_name.setdefault(step.name, set()).add(step)
    groups = [{step for name in names for step in by_name.get(name, ())} for names in kernels]
    computed = set().union(*groups)
    for group in groups:
        pending = list(group)
        while pending:
            removed = _sources(model, pending.pop()) - computed - group
            group |= removed
            pending += removed
    return list(dict.fromkeys(frozenset(group) for group in groups if group))


def first_divergence(model: Dissection, excerpts: Excerpts, groups: Sequence[Group]) -> Finding | None:
    alone = next(iter(excerpts.check([[step] for step in model.steps])), None)
    # A group that holds a faulty node would only blame a later one.
    end = alone.step.number if alone else len(model.steps)
    earlier = (frozenset(step for step in group if step.number < end) for group in groups)
    return _first_in_groups(excerpts, [group for group in earlier if len(group) > 1]) or alone


def divergence_across_kernels(
    model: Dissection, excerpts: Excerpts, groups: Sequence[Group]
) -> Finding | None:
    """Take each kernel with those that feed it, since a pass such as layout reaches from one to the next."""
    wider = []
    for group in groups:
        sources = set().union(*(_sources(model, step) for step in group)) - group
        wider.append(group.union(*(other for other in groups if not sources.isdisjoint(other))))
    return _first_in_groups(excerpts, wider)


def _first_in_groups(excerpts: Excerpts, groups: Sequence[Group]) -> Finding | None:
    """The first group that diverges, cut down at its end and then at its start while it still does."""
    findings = excerpts.check(groups)
    if not findings:
        return None
    steps = findings[0].steps
    first = (excerpts.check([steps[:count] for count in range(1, len(steps))]) or findings)[0]
    shorter = excerpts.check([first.steps[start:] for start in range(1, len(first.steps))])
    return next((finding for finding in shorter if finding.step is first.step), first)


def _sources(model: Dissection, step: Step) -> set[Step]:
    return {model.producers[name] for name in step.inputs if name in model.producers}
