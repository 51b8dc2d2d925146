"""Compiles what PyTorch has traced. Only a caller that has imported PyTorch gets here."""

import hashlib
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from tensmith.api.compiling import cached_model
from tensmith.api.digests import digest_bytes
from tensmith.api.model import Model
from tensmith.api.options import Options
from tensmith.backends import backend_for
from tensmith.compiler.pipeline import compile_graph
from tensmith.frontend.aten.exported import as_exported, decomposed, has_only_builtin_operators
from tensmith.frontend.aten.traced import Traced, import_traced


def compile_exported(program: Any, options: Options, threads: int | None) -> Model:
    """Decomposing takes seconds, so a cache hit goes without it where it can."""
    if has_only_builtin_operators(program):
        return compile_traced(as_exported(program), options, threads, lambda: decomposed(program))
    return compile_traced(decomposed(program), options, threads)


def compile_traced(
    traced: Traced, options: Options, threads: int | None, in_core: Callable[[], Traced] | None = None
) -> Model:
    """`in_core` gives `traced` in Core ATen, if it is not so already."""

    def write(file: BinaryIO) -> None:
        graph = import_traced(in_core() if in_core else traced, options.shapes)
        compile_graph(graph, backend_for(options.target), file, None, options.tuning, options.donate)

    return cached_model(_digest(traced), options, threads, write)


def _digest(traced: Traced) -> str:
    """It covers every byte of the weights, so a changed parameter is a miss."""
    digest = hashlib.sha256()
    for part in traced.contents():
        text = part if isinstance(part, str) else digest_bytes(np.ravel(part).view(np.uint8).data)
        digest.update(ascii(text).encode())
    return digest.hexdigest()
