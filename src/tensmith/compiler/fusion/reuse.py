"""Finds the updates that can take over their operand's memory.

    b = overwrite(a, u)    ->    s = sum(a)
    s = sum(a)                   b = overwrite(a, u)    # a's last reader, so b takes its buffer

This works on fused groups, since a group reads whatever the views that were inlined into it read.
"""

from collections.abc import Collection, Sequence

from tensmith.compiler.fusion.group import Group
from tensmith.ir.graph.node import Node


def readers_first(groups: Sequence[Group]) -> list[Group]:
    """Put off each update whose old value has readers to come, until its result is needed."""
    last = _last_readers(groups)
    order: list[Group] = []
    waiting: dict[Node, Group] = {}
    for group in groups:
        order += [waiting.pop(operand) for operand in group.operands if operand in waiting]
        if group.in_place and last[group.root.inputs[0]] is not group:
            waiting[group.root] = group
        else:
            order.append(group)
    return [*order, *waiting.values()]


def find_reuses(groups: Sequence[Group], kept: Collection[Node]) -> dict[Node, Node]:
    """The old value of each update after which nothing needs it, in order. `kept` are needed for good."""
    last = _last_readers(groups)
    updates = ((group, group.root.inputs[0]) for group in groups if group.in_place)
    return {
        group.root: old
        for group, old in updates
        if last[old] is group and old not in kept and group.operands.count(old) == 1
    }


def _last_readers(groups: Sequence[Group]) -> dict[Node, Group]:
    return {operand: group for group in groups for operand in group.operands}
