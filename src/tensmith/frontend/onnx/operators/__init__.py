"""The converters, a file for each family. Importing this package registers them all."""

from tensmith.frontend.onnx.operators import (
    activation,
    attention,
    bodies,
    contraction,
    creation,
    elementwise,
    indexing,
    movement,
    normalization,
    pooling,
    quantization,
    reduction,
    sampling,
    scatter,
    signal,
)

__all__ = [
    "activation",
    "attention",
    "bodies",
    "contraction",
    "creation",
    "elementwise",
    "indexing",
    "movement",
    "normalization",
    "pooling",
    "quantization",
    "reduction",
    "sampling",
    "scatter",
    "signal",
]
