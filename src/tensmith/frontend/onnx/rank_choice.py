"""Chooses among the ways to import a model whose ranks depend on sizes."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.protos import GraphProto
from tensmith.frontend.onnx.rank_guards import Guess, RankGuards
from tensmith.ir.graph.graph import Graph
from tensmith.ir.graph.node import Node

Imported: TypeAlias = tuple[Graph, Mapping[str, Node]]  # the graph, and the node behind each named tensor


def import_with_ranks(
    attempt: Callable[[], Imported], graph: GraphProto, answers: Mapping[str, bool] | None
) -> Imported:
    """The likeliest import that has the most of the declared ranks. Those may be stale, so none is required.

    Without `answers`, the model is refused if as good an import gives an output another rank.
    """
    declared = {
        value.name: len(value.type.tensor_type.shape.dim)
        for value in (*graph.value_info, *graph.output)
        if value.type.tensor_type.HasField("shape")
    }
    settled = answers is not None or all(value.name in declared for value in graph.output)
    guards = RankGuards(answers)
    best: list[tuple[Imported, dict[Guess, bool]]] = []
    fewest = len(declared)
    with guards.open():
        for imported in guards.solutions(attempt):
            if answers:  # a run has already left the case that was declared
                return imported
            faults = sum(node.rank != declared.get(name, node.rank) for name, node in imported[1].items())
            if faults < fewest:
                best, fewest = [], faults
            if faults == fewest:
                best.append((imported, dict(guards.guesses)))
                if faults == 0 and (settled or _open_output(best[0][0], imported)):
                    break
    (chosen, guesses), *others = best
    for other, its_guesses in others if answers is None else ():
        if name := _open_output(chosen, other):
            claim = next(key[1] for key, answer in guesses.items() if its_guesses.get(key) != answer)
            raise UnsupportedError(
                f"the rank of {guards.results[claim]} depends on whether `{claim}` is true, and so does that "
                f"of output {name!r}: pin the sizes in `shapes`, or declare the output's rank in the model"
            )
    return chosen


def _open_output(first: Imported, second: Imported) -> str | None:
    tensors = (name for name in first[0].outputs if name in first[1])
    return next((name for name in tensors if first[1][name].rank != second[1][name].rank), None)
