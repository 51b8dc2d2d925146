"""Holds code for another CPU, so that a cross-compiled model can be described and saved."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import BinaryIO, NoReturn

from tensmith.base.errors import ClosedError, UnsupportedError
from tensmith.base.resources import Resource
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable
from tensmith.runtime.requests import HostCallable, require_no_callbacks
from tensmith.runtime.signature import Signature


class ForeignExecutable:
    """An `Executable` whose `run` says why it cannot."""

    def __init__(self, source: os.PathLike[str] | BinaryIO, refusal: str) -> None:
        self._refusal = refusal
        self._lock = threading.Lock()  # keeps the artifact mapped while it is being copied
        self._artifact = Artifact(source)
        self._resource = Resource("models", self._artifact.close, "a cross-compiled model")
        self.manifest = self._artifact.manifest
        signature = Signature(self._artifact)
        self.inputs, self.outputs = signature.inputs, signature.outputs

    @property
    def closed(self) -> bool:
        return self._resource.closed

    def run(self, feeds: Mapping[str, object], outputs: Iterable[str] | None = None) -> NoReturn:
        self._require_open()
        raise UnsupportedError(self._refusal)

    def trace(self, feeds: Mapping[str, object], **options: object) -> NoReturn:
        self.run(feeds)

    def thread_ids(self) -> NoReturn:
        self.run({})

    def write_to(self, file: BinaryIO) -> None:
        with self.artifact() as artifact:
            artifact.write_to(file)

    @contextmanager
    def artifact(self) -> Iterator[Artifact]:
        with self._lock:
            self._require_open()
            require_no_callbacks(self.manifest)
            yield self._artifact

    def close(self) -> None:
        with self._lock:
            self._resource.close()

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedError("the model is closed")


def open_for_any_cpu(
    source: os.PathLike[str] | BinaryIO,
    threads: int | None,
    host_functions: Mapping[str, HostCallable] | None = None,
) -> Executable | ForeignExecutable:
    try:
        return Executable(source, threads, host_functions)
    except UnsupportedError as error:
        return ForeignExecutable(source, str(error))
