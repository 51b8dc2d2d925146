"""The hook through which a caller watches a compilation."""

from collections.abc import Mapping, Sequence


class Observer:
    """Sees nothing; override what you need."""

    def progress(self, stage: str, done: int, total: int) -> None:
        """`done` of the `total` steps of `stage` have finished."""

    def offered(self, kernel: str, key: str, options: Mapping[str, Sequence[str]]) -> None:
        """A kernel's template could have taken any of these options at each of its choices."""

    def wants(self, kind: str) -> bool:
        """Whether to print "graph" (after each pass), "loops", "llvm" or "assembly" for `show`."""
        return False

    def show(self, kind: str, title: str, text: str) -> None:
        """Receive one printed program."""
