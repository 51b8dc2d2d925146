"""The whole compiler, top to bottom."""

from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from tensmith.base.target import Target
from tensmith.compiler.lower import lower
from tensmith.compiler.observer import Observer
from tensmith.compiler.passes.common_subexpressions import merge_common_subexpressions
from tensmith.compiler.passes.fold_constants import fold_constants
from tensmith.compiler.passes.fold_scales import fold_scales
from tensmith.compiler.passes.layout import pad_thin_convolutions, sink_transposes
from tensmith.compiler.passes.narrow_products import narrow_quantised_products, round_products
from tensmith.compiler.passes.simplify import simplify
from tensmith.compiler.passes.widen_products import widen_products
from tensmith.compiler.vm.writer import write_artifact
from tensmith.ir.graph.graph import Graph, verify


def passes(target: Target) -> list[Callable[[Graph], Graph]]:
    """Every pass also removes dead nodes, since it keeps only what the outputs reach."""
    return [
        widen_products,
        fold_constants,
        merge_common_subexpressions,
        simplify,
        sink_transposes,
        partial(narrow_quantised_products, target=target),
        fold_scales,
        partial(round_products, target=target),
        pad_thin_convolutions,
        merge_common_subexpressions,
    ]


def optimise(graph: Graph, target: Target, observer: Observer) -> Graph:
    if observer.wants("graph"):
        observer.show("graph", "imported", str(graph))
    steps = passes(target)
    for done, transform in enumerate(steps, 1):
        graph = transform(graph)
        observer.progress("Optimising the graph", done, len(steps))
        if observer.wants("graph"):
            observer.show("graph", getattr(transform, "func", transform).__name__, str(graph))
    verify(graph)
    return graph


def compile_graph(graph: Graph, target: Target, file: BinaryIO, observer: Observer | None = None) -> None:
    """Write `graph` to `file` as an artifact for `target`."""
    observer = observer or Observer()
    program = lower(optimise(graph, target, observer), target, observer)
    write_artifact(program, target, file, observer)
