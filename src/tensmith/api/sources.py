"""The forms in which a model arrives, behind one interface."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tensmith.api import hub
from tensmith.api.digests import digest_bytes, digest_file
from tensmith.base.errors import InputError, ModelError
from tensmith.runtime.artifact import is_artifact

if TYPE_CHECKING:
    from onnx import ModelProto

    from tensmith.frontend.onnx import ModelFile

SourceLike: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto"


def file_stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Source:
    """A model that can be hashed without being parsed, which is all that a cache hit needs."""

    def __init__(self, source: SourceLike) -> None:
        self._hub_file: hub.HubFile | None = None
        self._stamps: dict[Path, tuple[int, ...] | None] = {}
        self._content: Path | bytes | ModelProto
        if isinstance(source, str) and source.startswith(hub.SCHEME):
            self._hub_file = hub.download(source)
            self._content = self._hub_file.path
        elif isinstance(source, str | os.PathLike):
            self._content = Path(os.fsdecode(source))
        elif isinstance(source, bytes | bytearray | memoryview):
            self._content = bytes(source)
        else:
            import onnx

            if not isinstance(source, onnx.ModelProto):
                forms = (
                    "a path, hf://OWNER/REPO/FILE, ONNX bytes, an onnx.ModelProto, "
                    "what torch.export.export gives, or a lang function"
                )
                raise InputError(f"cannot compile an object of type {type(source).__name__}: pass {forms}")
            self._content = source

    @property
    def path(self) -> Path | None:
        return self._content if isinstance(self._content, Path) else None

    def read(self) -> "ModelFile":
        """Parse the model, and fetch its external data if that is on the hub."""
        from tensmith.frontend.onnx import read_model
        from tensmith.frontend.onnx.tensors import external_path

        if self.path and is_artifact(self.path):
            raise ModelError(f"'{self.path}' is already compiled: open it with tensmith.load")
        model = read_model(self._content)
        for location in model.external_files:
            external_path(model.folder, location)  # refuses a file outside the model's folder
            self._fetch(location)
        return model

    def digest(self) -> str | None:
        """The hash of the model itself, or None if it cannot be taken; `read` then says what is wrong."""
        if isinstance(self._content, Path):
            return self._digest_file(self._content)
        if isinstance(self._content, bytes):
            return digest_bytes(self._content)
        from google.protobuf.message import EncodeError  # type: ignore[import-untyped]

        try:
            return digest_bytes(self._content.SerializeToString(deterministic=True))
        except (EncodeError, ValueError):  # over protobuf's limit of 2 GB
            return None

    def digest_external(self, location: str) -> str | None:
        self._fetch(location)
        return self._digest_file(self.path.parent / location) if self.path else None

    def require_unchanged(self) -> None:
        """Refuse what was built from other content than was hashed, as it would poison the cache."""
        for path, stamp in self._stamps.items():
            if file_stamp(path) != stamp:
                raise ModelError(f"'{path}' changed while it was being compiled")

    def _fetch(self, location: str) -> None:
        if self._hub_file:
            self._hub_file.download_beside(location)

    def _digest_file(self, path: Path) -> str | None:
        try:
            if not path.is_file():  # opening a pipe would block, or use up its content
                return None
            self._stamps[path] = file_stamp(path)
            return digest_file(path)
        except OSError:
            return None
