"""The whole compiler, top to bottom."""

from collections.abc import Callable
from typing import BinaryIO

from tensmith.base.target import Target
from tensmith.compiler.lower import lower
from tensmith.compiler.observer import Observer
from tensmith.compiler.passes.common_subexpressions import merge_common_subexpressions
from tensmith.compiler.passes.fold_constants import fold_constants
from tensmith.compiler.passes.fold_scales import fold_scales
from tensmith.compiler.passes.layout import pad_thin_convolutions, sink_transposes
from tensmith.compiler.passes.simplify import simplify
from tensmith.compiler.passes.widen_products import widen_products
from tensmith.compiler.vm.writer import write_artifact
from tensmith.ir.graph.graph import Graph, verify

# Every pass also removes dead nodes, since it keeps only what the outputs reach.
PASSES: tuple[Callable[[Graph], Graph], ...] = (
    widen_products,
    fold_constants,
    merge_common_subexpressions,
    simplify,
    sink_transposes,
    fold_scales,
    pad_thin_convolutions,
    merge_common_subexpressions,
)


def optimise(graph: Graph, observer: Observer) -> Graph:
    if observer.wants("graph"):
        observer.show("graph", "imported", str(graph))
    for done, transform in enumerate(PASSES, 1):
        graph = transform(graph)
        observer.progress("Optimising the graph", done, len(PASSES))
        if observer.wants("graph"):
            observer.show("graph", transform.__name__, str(graph))
    verify(graph)
    return graph


def compile_graph(graph: Graph, target: Target, file: BinaryIO, observer: Observer | None = None) -> None:
    """Write `graph` to `file` as an artifact for `target`."""
    observer = observer or Observer()
    program = lower(optimise(graph, observer), target, observer)
    write_artifact(program, target, file, observer)
