"""Decides which nodes share a kernel.

First the templates claim their nodes, going forward: a product takes its epilogue, and a last-axis reduction
the rest of its row. A claimed set is closed: only its last node is used outside it. The groups can
therefore run in the order of their last nodes.

Then, going backward, each other node joins the groups that read it if that repeats no arithmetic (but
for subtracting a mean), and otherwise starts a group of its own. Every read is tracked by its symbolic index,
which shows repetition.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensmith.compiler.fusion.group import Group, forward_index, is_product, is_update, is_view, read_index
from tensmith.ir.expr.formula import index_variables
from tensmith.ir.expr.index import Index, flatten
from tensmith.ir.expr.size import (
    Operation,
    Size,
    Variable,
    atom_of,
    estimate,
    factors,
    leaves,
    lift,
    linear_in,
    product,
)
from tensmith.ir.graph.graph import Graph, reachable
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import Lanes
from tensmith.ops.contraction import matmul
from tensmith.ops.elementwise import cast, sub
from tensmith.ops.linear import linear
from tensmith.ops.masks import faint_outside
from tensmith.ops.movement import concat, pad
from tensmith.ops.reduction import reduce

MOST_STAGES = 48
DEEPEST_INLINING = 24  # bounds both a kernel's size and the recursion that builds it
MOST_MEMBERS = 256
MOST_INDEX_OPERATIONS = 24  # each reshape in a chain can multiply them, and the time to compile with them
CENTRED_SHARE = 16
WIDEST_HEAD = 512  # attention keeps each row's query and sums in cache, which needs them narrow


def fuse(graph: Graph, weights: Collection[Node]) -> list[Group]:
    """The groups that compute every node but `weights`, in an order in which they can run."""
    claims = _Claims(graph, weights)
    return _inline(graph, weights, claims.groups)


class _Claims:
    def __init__(self, graph: Graph, weights: Collection[Node]) -> None:
        self._graph, self._weights, self._outputs = graph, weights, set(graph.outputs.values())
        self.groups: dict[Node, Group] = {}
        for seeks, claim in ((_has_epilogue, self._product), (_reduces_rows, self._rows)):
            for node in graph.nodes:
                if node not in weights and node not in self.groups and seeks(node) and (group := claim(node)):
                    group.members = set(group.stages)
                    self.groups.update(dict.fromkeys(group.stages, group))

    def _product(self, node: Node) -> Group:
        if node.op is matmul and self._is_narrow(node, node.inputs[1].shape[-2]):
            for chain in self._closed_chains(node, lambda user, _: _fits_row(user, node.shape)):
                last, users = chain[-1], self._graph.users[chain[-1]]
                if len(users) == 1 and last not in self._outputs and self._ends_attention(chain, users[0]):
                    return replace(self._with_epilogue(users[0]), scores=node, rows=chain[1:])
        return self._with_epilogue(node)

    def _is_narrow(self, node: Node, extent: Size) -> bool:
        return node.inputs[1] not in self._weights and estimate(extent) <= WIDEST_HEAD

    def _ends_attention(self, chain: Sequence[Node], user: Node) -> bool:
        scores, last = chain[0], chain[-1]
        return (
            user.op is matmul
            and is_product(user)
            and user.inputs[0] is last is not user.inputs[1]
            and (last.shape, last.dtype, user.shape[:-1]) == (scores.shape, scores.dtype, scores.shape[:-1])
            and any(node.op is reduce for node in chain)
            and self._is_narrow(user, user.shape[-1])
        )

    def _with_epilogue(self, node: Node) -> Group:
        indices = {node: index_variables(node.shape)}

        def follows(user: Node, members: Collection[Node]) -> bool:
            found = {
                forward_index(user, operand, indices[operand])
                for operand in user.inputs
                if operand in members
            }
            index = found.pop()
            if index is None or found or _is_tangled(index):
                return False
            indices[user] = index
            return True

        # Stop short of a transpose that would scatter the stores: its reader can do it on the way in.
        chains = self._closed_chains(node, follows)
        chains = (chain for chain in chains if _has_step(indices[chain[-1]], chain[-1], indices[node][-1]))
        chain = next(chains)
        if self._feeds_an_epilogue(chain[-1]):  # which can do any widening itself
            chain = min((chain, *chains), key=lambda chain: min(chain[-1].dtype.itemsize, 4))
        return Group(chain[-1], product=node, epilogue=chain[1:])

    def _feeds_an_epilogue(self, node: Node) -> bool:
        users = self._graph.users[node]
        if len(users) != 1 or node in self._outputs or users[0] not in self.groups:
            return False
        return users[0] in self.groups[users[0]].epilogue and users[0].shape == node.shape

    def _rows(self, node: Node) -> Group | None:
        shape = node.inputs[0].shape
        for chain in self._closed_chains(node, lambda user, _: _fits_row(user, shape)):
            if chain[-1].shape == shape:
                return Group(chain[-1], rows=chain)
        return None

    def _closed_chains(
        self, seed: Node, accepts: Callable[[Node, Collection[Node]], bool]
    ) -> Iterator[list[Node]]:
        """Each closed set that grows forward from `seed` through accepted nodes, largest first."""
        users = self._graph.users
        places = {seed: 0}
        waiting = [(user.serial, user) for user in users[seed]]
        queued = set(users[seed])
        heapq.heapify(waiting)
        while waiting and len(places) < MOST_STAGES:
            node = heapq.heappop(waiting)[1]
            if node not in self.groups and accepts(node, places):
                places[node] = len(places)
                for user in set(users[node]) - queued:
                    heapq.heappush(waiting, (user.serial, user))
                    queued.add(user)
        chain, closed, reach = list(places), [], 0
        for place, node in enumerate(chain):
            if reach <= place:
                closed.append(chain[: place + 1])
            escapes = MOST_STAGES if node in self._outputs else 0
            reach = max(reach, escapes, *(places.get(user, MOST_STAGES) for user in users[node]))
        return reversed(closed)


def _has_epilogue(node: Node) -> bool:
    return node.op is linear or is_product(node)


def _reduces_rows(node: Node) -> bool:
    return node.op is reduce and node.attributes["axes"] == (node.rank - 1,) and node.inputs[0].shape[-1] != 1


def _fits_row(node: Node, shape: Index) -> bool:
    if _reduces_rows(node):
        return node.inputs[0].shape == shape
    return node.op is not None and node.op.elementwise and node.shape in (shape, (*shape[:-1], 1))


def _has_step(index: Index, node: Node, axis: Size) -> bool:
    """Whether neighbours along `axis` are mostly neighbours in `node`'s memory."""
    return isinstance(axis, int) or Lanes.covering(axis, 4).is_contiguous(flatten(index, node.shape))


def _is_tangled(index: Index) -> bool:
    return sum(map(_index_operations, index)) > MOST_INDEX_OPERATIONS


def _index_operations(position: Size) -> int:
    """Divisions, remainders, minima and maxima of loop indices, with a repeated one counted each time."""
    return sum(
        1 + _index_operations(atom.left) + _index_operations(atom.right)
        for atom in factors(position)
        if isinstance(atom, Operation) and any(isinstance(leaf, Variable) for leaf in leaves(lift(atom)))
    )


@dataclass(frozen=True)
class _Use:
    """One read of a node by a group."""

    group: Group
    index: Index
    depth: int = 0
    repeated: bool = False  # each element is read more than once
    run: Size | None = None  # the reader takes addresses, and needs this axis to be contiguous


def _inline(graph: Graph, weights: Collection[Node], claimed: dict[Node, Group]) -> list[Group]:
    uses: dict[Node, list[_Use]] = defaultdict(list)
    outputs, groups = set(graph.outputs.values()), []
    outputs.update(each for node in graph.nodes if node.is_routine for each in (node, *node.inputs))
    outputs.update(each for node in graph.nodes if node.op is faint_outside for each in node.inputs[1:])
    for node in reversed(graph.nodes):
        if node in weights:
            continue
        own = list(dict.fromkeys(uses.pop(node, [])))
        group = claimed.get(node)
        if group is not None:
            if node is group.root:
                groups.append(group)
                for operand, use in _stage_reads(group):
                    if operand not in group.members:
                        uses[operand].append(use)
            continue
        if is_update(node):
            groups.append(Group(node, members={node}, in_place=True))
            old, update, *positions = node.inputs
            outputs.update((old, *positions))
            if old in reachable([update], partial(_inlinable_inputs, claimed)):
                outputs.add(update)  # or the kernel would read what it is writing
            uses[update].append(_Use(groups[-1], index_variables(update.shape)))
            continue
        if node in outputs or not _can_inline(node, own):
            groups.append(Group(node))
            own = [_Use(groups[-1], index_variables(node.shape))]
        for use in own:
            use.group.members.add(node)
            for operand, inner in _reads(node, use):
                uses[operand].append(inner)
    return groups[::-1]


def _inlinable_inputs(claimed: Collection[Node], node: Node) -> Sequence[Node]:
    return () if node in claimed or node.is_routine or is_update(node) else node.inputs


def _can_inline(node: Node, uses: Sequence[_Use]) -> bool:
    if not uses or any(
        use.depth >= DEEPEST_INLINING or len(use.group.members) >= MOST_MEMBERS or _is_tangled(use.index)
        for use in uses
    ):
        return False
    if is_view(node):
        return all(_keeps_run(node, use) and not _tangles_symbols(node, use) for use in uses)
    use = uses[0]
    if any(each.run is not None for each in uses):
        return False
    if not node.inputs:
        return True
    if _is_centring(node) and not any(each.repeated for each in uses):
        return True
    if node.op is cast and node.inputs[0].dtype.is_half and all(each.group.scores for each in uses):
        return True  # widening a cache as it is read costs less than reading a wide copy
    if any(each.repeated or (each.group, each.index) != (use.group, use.index) for each in uses):
        return False
    if not node.definition.reductions:
        return True
    return not use.group.stages and not any(member.definition.reductions for member in use.group.members)


def _is_centring(node: Node) -> bool:
    """Whether it subtracts a few numbers from many, which costs less to repeat than to store and load."""
    return node.op is sub and estimate(node.inputs[1].size) * CENTRED_SHARE <= estimate(node.size)


def _tangles_symbols(view: Node, use: _Use) -> bool:
    """Whether it would nest many divisions by symbols, on which the algebra can spend minutes."""
    if isinstance(view.size, int) or not any(map(_index_operations, use.index)):
        return False
    return _is_tangled(read_index(view, view.definition.reads[0], use.index))


def _keeps_run(view: Node, use: _Use) -> bool:
    if use.run is None or isinstance(use.run, int):
        return True
    offset = flatten(read_index(view, view.definition.reads[0], use.index), view.inputs[0].shape)
    step = linear_in(offset, atom_of(use.run))
    return step is not None and step[0] == 1


def _reads(node: Node, use: _Use) -> Iterator[tuple[Node, _Use]]:
    formula = node.definition
    count = product(
        (node.size, *(extent for reduction in formula.reductions for extent in reduction.extents))
    )
    for read in formula.reads:
        operand = node.inputs[read.slot]
        repeats = node.op not in (concat, pad) and estimate(count) > estimate(operand.size)
        index = read_index(node, read, use.index)
        yield operand, replace(use, index=index, depth=use.depth + 1, repeated=use.repeated or repeats)


def _stage_reads(group: Group) -> Iterator[tuple[Node, _Use]]:
    """What the template's own nodes read."""
    for node in filter(None, (group.scores, group.product)):
        left, right = (_Use(group, index_variables(operand.shape)) for operand in node.inputs[:2])
        yield node.inputs[0], left if group.scores else replace(left, run=left.index[-1], repeated=True)
        yield node.inputs[1], replace(right, repeated=node.op is not matmul)
    if group.rows:
        full = index_variables(group.rows[-1].shape)
        for node in group.rows:
            if node.op is reduce:
                yield node.inputs[0], _Use(group, full)
            else:
                yield from _reads(node, _Use(group, (*full[:-1], 0 if node.shape[-1] == 1 else full[-1])))
    for node in group.epilogue:
        yield from _reads(node, _Use(group, index_variables(node.shape)))
