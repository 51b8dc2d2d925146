"""The whole compiler, top to bottom."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from tensmith.backends.cpu.passes.dot_products import narrow_quantised_products, round_products
from tensmith.backends.cpu.passes.low_precision_weights import keep_weights_narrow
from tensmith.backends.cpu.passes.prepare_linear import prepare_linear
from tensmith.base.errors import InputError
from tensmith.base.target import Target
from tensmith.compiler.kernels.choices import Tuning
from tensmith.compiler.lower import Shared, lower
from tensmith.compiler.observer import Observer
from tensmith.compiler.passes.common_subexpressions import merge_common_subexpressions
from tensmith.compiler.passes.fold_constants import fold_constants
from tensmith.compiler.passes.fold_requantisation import fold_requantisation
from tensmith.compiler.passes.fold_scales import fold_scales
from tensmith.compiler.passes.layout import pad_thin_convolutions, sink_transposes
from tensmith.compiler.passes.mask_bounds import find_visible_keys
from tensmith.compiler.passes.simplify import simplify
from tensmith.compiler.passes.split_reductions import split_reductions
from tensmith.compiler.passes.widen_products import widen_products
from tensmith.compiler.vm.modules import compile_regions, debug_functions
from tensmith.compiler.vm.program import Contents, Program
from tensmith.compiler.vm.writer import write_artifact
from tensmith.ir.expr.size import Atom
from tensmith.ir.graph.control import Function, Module
from tensmith.ir.graph.graph import Graph, verify
from tensmith.ir.graph.regions import Region
from tensmith.runtime.requests import HostCallable


def passes(target: Target) -> list[Callable[[Graph], Graph]]:
    """Every pass also removes dead nodes, since it keeps only what the outputs reach."""
    return [
        widen_products,
        fold_constants,
        merge_common_subexpressions,
        simplify,
        sink_transposes,
        partial(narrow_quantised_products, target=target),
        fold_requantisation,
        partial(keep_weights_narrow, target=target),
        fold_scales,
        partial(round_products, target=target),
        partial(prepare_linear, target=target),
        pad_thin_convolutions,
        find_visible_keys,
        split_reductions,
        merge_common_subexpressions,
    ]


def optimise(graph: Graph, target: Target, observer: Observer, symbols: Iterable[Atom] = ()) -> Graph:
    if observer.wants("graph"):
        observer.show("graph", "imported", str(graph))
    steps = passes(target)
    for done, transform in enumerate(steps, 1):
        graph = transform(graph)
        observer.progress("Optimising the graph", done, len(steps))
        if observer.wants("graph"):
            observer.show("graph", getattr(transform, "func", transform).__name__, str(graph))
    verify(graph, symbols)
    return graph


def compile_graph(
    graph: Graph,
    target: Target,
    file: BinaryIO,
    observer: Observer | None = None,
    tuning: Tuning | None = None,
    donated: Collection[str] = (),
) -> None:
    """Write `graph` to `file` as an artifact for `target`. A run may overwrite the `donated` inputs."""
    if any(node.is_control for node in graph.nodes):
        compile_module(Module({"main": Function(graph)}), target, file, observer, tuning, donated)
        return
    _require_inputs(graph, donated)
    observer = observer or Observer()
    program = lower(optimise(graph, target, observer), target, observer, Shared(target, tuning, graph.nodes))
    write_artifact(Contents({"main": program}, donated=donated), target, file, observer)


def compile_module(
    module: Module,
    target: Target,
    file: BinaryIO,
    observer: Observer | None = None,
    tuning: Tuning | None = None,
    donated: Collection[str] = (),
) -> dict[str, HostCallable]:
    """Write `module` to `file` as an artifact, and give the host functions that its `debug`s need."""
    if donated:
        _require_inputs(module.functions["main"].graph, donated)
    observer, shared = observer or Observer(), Shared(target, tuning, module.nodes())

    def compile_region(region: Region) -> Program:
        return lower(optimise(region.graph, target, observer, region.symbols), target, observer, shared)

    contents = compile_regions(module, compile_region, shared.weights)
    write_artifact(replace(contents, donated=donated), target, file, observer)
    return debug_functions(module)


def _require_inputs(graph: Graph, donated: Collection[str]) -> None:
    tensors = [node.name for node in graph.inputs if node.structure is None]
    if unknown := [name for name in donated if name not in tensors]:
        raise InputError(f"donate names {unknown[0]!r}, but the inputs that are tensors are {tensors}")
