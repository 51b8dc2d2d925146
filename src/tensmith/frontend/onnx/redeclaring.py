"""Copies of a model whose inputs are declared otherwise."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensmith.frontend.onnx.files import ModelFile
from tensmith.frontend.onnx.protos import ModelProto, TensorProto


def redeclared(
    model: ModelFile, shapes: Mapping[str, Sequence[int | str]], values: Mapping[str, bytes]
) -> ModelFile:
    """Each input in `shapes` gets that shape, and loses its default. One in `values` becomes that constant.

    An empty name stands for any size. A value is a serialised `TensorProto`.
    """
    if not shapes and not values:
        return model
    outline = ModelProto()
    outline.CopyFrom(model.outline)
    graph, changed = outline.graph, {*shapes, *values}
    weights = list(model.weights) or [None] * len(graph.initializer)
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name in changed:
            del graph.initializer[place], weights[place]
    for place in reversed(range(len(graph.sparse_initializer))):
        if graph.sparse_initializer[place].values.name in changed:
            del graph.sparse_initializer[place]
    for place, declared in reversed(list(enumerate(graph.input))):
        if declared.name in values:
            graph.initializer.append(TensorProto.FromString(values[declared.name]))
            weights.append(None)
            del graph.input[place]
        elif declared.name in shapes:
            shape = declared.type.tensor_type.shape
            shape.Clear()
            shape.SetInParent()
            for size in shapes[declared.name]:
                setattr(shape.dim.add(), "dim_value" if isinstance(size, int) else "dim_param", size)
    return replace(model, outline=outline, weights=weights if model.weights else ())
