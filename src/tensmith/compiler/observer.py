"""The hook through which a caller watches a compilation."""


class Observer:
    """Sees nothing; override what you need."""

    def progress(self, stage: str, done: int, total: int) -> None:
        """`done` of the `total` steps of `stage` have finished."""

    def wants(self, kind: str) -> bool:
        """Whether to print "graph" (after each pass), "loops", "llvm" or "assembly" for `show`."""
        return False

    def show(self, kind: str, title: str, text: str) -> None:
        """Receive one printed program."""
