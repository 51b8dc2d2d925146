"""Keeps a checkpoint from gathering in memory while it is compiled, and afterwards."""

import ctypes

from tensmith.compiler.observer import Observer
from tensmith.llm.tensor_files import Tensors


class Paging(Observer):
    """Drops the checkpoint's pages at each step, such as the packing of a weight, and passes progress on."""

    def __init__(self, tensors: Tensors, observer: Observer | None) -> None:
        self._tensors, self._observer = tensors, observer or Observer()

    def progress(self, stage: str, done: int, total: int) -> None:
        self._tensors.drop_pages()
        self._observer.progress(stage, done, total)


def return_freed_memory() -> None:
    """glibc would keep most of the quantised matrices' memory, since small live blocks lie among them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
