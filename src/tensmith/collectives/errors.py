"""What can go wrong with a collective or an algorithm."""

from tensmith.base.errors import TensmithError


class CollectiveError(TensmithError):
    """The workers' calls do not fit together."""


class AbortedError(CollectiveError):
    """A collective was given up because of a fault elsewhere."""


class VerificationError(TensmithError):
    """An algorithm is wrong. `rank`, `step` and `chunk` say where, and are None where they do not apply."""

    def __init__(
        self, message: str, rank: int | None = None, step: int | None = None, chunk: str | None = None
    ) -> None:
        super().__init__(message)
        self.rank, self.step, self.chunk = rank, step, chunk
