"""The errors that Tensmith raises."""


class TensmithError(Exception):
    """The base of every error that Tensmith raises on purpose."""


class ModelError(TensmithError):
    """A model or an artifact is missing, malformed or damaged."""


class UnsupportedError(TensmithError):
    """A valid request that this release, or this machine, cannot serve."""


class InputError(TensmithError):
    """An input or an argument does not fit the model."""


class ContextLengthError(InputError):
    """A text has more tokens than its model can attend to."""


class ClosedError(TensmithError):
    """An object was used after `close()`."""


class WorkerError(TensmithError):
    """A session's worker raised an exception, died or was stuck. `rank` is None if no one is to blame."""

    def __init__(self, message: str, rank: int | None = None, traceback: str = "") -> None:
        super().__init__(message)
        self.rank, self.traceback = rank, traceback


class RemoteError(TensmithError):
    """A tracker, a server or a device refused a request, failed, or could not be reached."""
