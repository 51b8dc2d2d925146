"""Runs the front end and the compiler. Only a real compilation imports this, and with it ONNX and LLVM."""

from typing import BinaryIO

from tensmith.api.options import Options, Shapes
from tensmith.base.errors import TensmithError
from tensmith.compiler.observer import Observer
from tensmith.compiler.pipeline import compile_graph
from tensmith.frontend.onnx import ModelFile, import_model


def build(model: ModelFile, options: Options, file: BinaryIO, observer: Observer | None) -> None:
    """Write the model's artifact to `file`."""
    observer = observer or Observer()
    try:
        observer.progress("importing", 0, 1)
        graph = import_model(model, _widen_lone_sizes(model, options.shapes))
        compile_graph(graph, options.target, file, observer)
    except MemoryError as error:
        raise TensmithError(f"there is not enough memory to compile the model: {error}") from None


def _widen_lone_sizes(model: ModelFile, shapes: Shapes) -> Shapes:
    """An input's shape may be given as `5` for `(5,)`, as in NumPy. The command line has no other way."""
    inputs = model.proto.graph.input
    sizes = {dimension.dim_param for value in inputs for dimension in value.type.tensor_type.shape.dim}
    names = {value.name for value in inputs} - sizes
    return {name: (pin,) if name in names and isinstance(pin, int) else pin for name, pin in shapes.items()}
