"""Compiles for a session, whose program expects no wait: it is logged, and a long one shows a bar."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from tensmith.api.compiling import Compilation
from tensmith.api.model import Model
from tensmith.api.options import Options
from tensmith.api.sources import SourceLike
from tensmith.api.targets import opener_on

if TYPE_CHECKING:
    from tensmith.compiler.observer import Observer

LOG = logging.getLogger("tensmith.ort")
BAR_DELAY_SECONDS = 1.0
_TERMINAL = threading.Lock()  # two bars would draw over each other


def compile_watched(
    source: SourceLike, options: Options, threads: int | None, *, name: str, seed: int | None, device: str
) -> Model:
    model = Compilation(source, options, threads, lambda: _watch(name), opener_on(device)).model()
    model._executable.seed = seed
    return model


@contextmanager
def _watch(name: str) -> "Iterator[Observer | None]":
    LOG.info("compiling %s; later sessions will find it in the compile cache", name)
    start, observer = time.monotonic(), None
    with ExitStack() as stack:
        if _is_terminal(sys.stderr) and _TERMINAL.acquire(blocking=False):
            stack.callback(_TERMINAL.release)
            from tensmith.api.progress import progress_bar  # rich is slow to import

            observer = stack.enter_context(progress_bar(BAR_DELAY_SECONDS))
        yield observer
    LOG.info("compiled %s in %.1f s", name, time.monotonic() - start)


def _is_terminal(stream: Any) -> bool:
    """Programs replace stderr with None, and with objects that can only write."""
    try:
        return bool(stream.isatty())
    except (AttributeError, ValueError):
        return False
