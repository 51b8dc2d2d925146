"""Programs written in `tensmith.lang`, which sits above this layer and so is known only by this interface."""

from collections.abc import Mapping
from typing import BinaryIO, Protocol, runtime_checkable

from tensmith.api.options import Options
from tensmith.runtime.requests import HostCallable


@runtime_checkable
class LangSource(Protocol):
    def _write_model(self, options: Options, file: BinaryIO) -> Mapping[str, HostCallable]:
        """Write its artifact, and give the Python functions that the artifact calls."""
