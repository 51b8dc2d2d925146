"""Importing this fills the table of converters."""

from tensmith.frontend.aten.operators import (  # noqa: F401
    creation,
    elementwise,
    images,
    indexing,
    layers,
    movement,
    reduction,
)
