"""Keeps a checkpoint from gathering in memory while it is compiled."""

from tensmith.compiler.observer import Observer
from tensmith.llm.tensor_files import TensorSource


class Paging(Observer):
    """Drops the checkpoint's pages at each step, such as the packing of a weight, and passes progress on."""

    def __init__(self, tensors: TensorSource, observer: Observer | None) -> None:
        self._tensors, self._observer = tensors, observer or Observer()

    def progress(self, stage: str, done: int, total: int) -> None:
        self._tensors.drop_pages()
        self._observer.progress(stage, done, total)
