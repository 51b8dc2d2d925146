"""Compiles what PyTorch has traced. Only a caller that has imported PyTorch gets here."""

import hashlib
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from tensmith.api.digests import digest_bytes
from tensmith.api.options import Options
from tensmith.backends import backend_for
from tensmith.compiler.pipeline import compile_graph
from tensmith.frontend.aten.exported import as_exported, decomposed, has_only_builtin_operators
from tensmith.frontend.aten.traced import Traced, import_traced


def exported_writer(program: Any, options: Options) -> tuple[str, Callable[[BinaryIO], None]]:
    """Decomposing takes seconds, so a cache hit goes without it where it can."""
    if has_only_builtin_operators(program):
        return traced_writer(as_exported(program), options, lambda: decomposed(program))
    return traced_writer(decomposed(program), options)


def traced_writer(
    traced: Traced, options: Options, in_core: Callable[[], Traced] | None = None
) -> tuple[str, Callable[[BinaryIO], None]]:
    """Its hash, and what compiles it. `in_core` gives `traced` in Core ATen, if it is not so already."""

    def write(file: BinaryIO) -> None:
        graph = import_traced(in_core() if in_core else traced, options.shapes)
        compile_graph(graph, backend_for(options.target), file, None, options.tuning, options.donate)

    return _digest(traced), write


def _digest(traced: Traced) -> str:
    """It covers every byte of the weights, so a changed parameter is a miss."""
    digest = hashlib.sha256()
    for part in traced.contents():
        text = part if isinstance(part, str) else digest_bytes(np.ravel(part).view(np.uint8).data)
        digest.update(ascii(text).encode())
    return digest.hexdigest()
