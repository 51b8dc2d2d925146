"""Runs the front end and the compiler. Only a real compilation imports this, and with it ONNX and LLVM."""

from collections.abc import Collection
from typing import BinaryIO

from tensmith.api.options import Options, Shapes
from tensmith.backends import backend_for
from tensmith.base.errors import TensmithError
from tensmith.compiler.observer import Observer
from tensmith.compiler.pipeline import LARGE_GRAPH, compile_graph
from tensmith.frontend.onnx import ModelFile, import_model
from tensmith.frontend.onnx.redeclaring import redeclared
from tensmith.frontend.onnx.registry import CUSTOM_OPERATORS
from tensmith.ir.graph.digest import digest_nodes
from tensmith.ir.graph.graph import Graph


def build(model: ModelFile, options: Options, file: BinaryIO, observer: Observer | None) -> None:
    """Write the model's artifact to `file`."""
    observer = observer or Observer()
    try:
        observer.progress("importing", 0, 1)
        backend = backend_for(options.target)
        with backend.code() as code:
            if len(model.outline.graph.node) >= LARGE_GRAPH:
                code.prepare(procedures=False)
            graph = _imported(model, options, options.donate)
            compile_graph(graph, backend, file, observer, options.tuning, options.donate, code)
    except MemoryError as error:
        raise TensmithError(f"there is not enough memory to compile the model: {error}") from None


def digest_definitions(model: ModelFile, options: Options) -> str | None:
    """The hash of what users' operators compute in this model, if it has any. No file holds that."""
    domains = {each.domain for each in (*model.outline.opset_import, *model.outline.graph.node)}
    if not any(domain in domains for domain, _ in CUSTOM_OPERATORS):
        return None
    graph = _imported(model, options)
    return digest_nodes((*graph.inputs, *graph.nodes, *graph.outputs.values()), graph.checks)


def _imported(model: ModelFile, options: Options, donated: Collection[str] = ()) -> Graph:
    shapes = widen_lone_sizes(model, options.shapes)
    if (variant := options.variant) is None:
        return import_model(model, shapes, donated)
    model = redeclared(model, dict(variant.shapes), dict(variant.values))
    named = {
        size.dim_param for value in model.outline.graph.input for size in value.type.tensor_type.shape.dim
    }
    shapes = {name: pin for name, pin in shapes.items() if name in named}  # `variant` holds the others
    return import_model(model, shapes, donated, dict(variant.answers))


def widen_lone_sizes(model: ModelFile, shapes: Shapes) -> Shapes:
    """An input's shape may be given as `5` for `(5,)`, as in NumPy. The command line has no other way."""
    inputs = model.outline.graph.input
    sizes = {dimension.dim_param for value in inputs for dimension in value.type.tensor_type.shape.dim}
    names = {value.name for value in inputs} - sizes
    return {name: (pin,) if name in names and isinstance(pin, int) else pin for name, pin in shapes.items()}
