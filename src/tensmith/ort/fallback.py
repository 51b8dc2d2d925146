"""Runs on the real ONNX Runtime a model that Tensmith has refused."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from onnx import ModelProto

from tensmith.api.sources import Source, SourceLike
from tensmith.base.errors import ClosedError, ModelError, TensmithError, UnsupportedError
from tensmith.ort import real_package
from tensmith.ort.descriptions import ModelMetadata, NodeArg
from tensmith.ort.errors import NoSuchFile, from_real
from tensmith.ort.options import SessionOptions, current_seed
from tensmith.ort.providers import CPU_PROVIDER

enabled = False  # set by `install`


class RealSession:
    def __init__(self, session: Any) -> None:
        self._session = session
        self.inputs, self.outputs, self.defaults = (
            [NodeArg(value.name, value.type, value.shape) for value in values]
            for values in (
                session.get_inputs(),
                session.get_outputs(),
                session.get_overridable_initializers(),
            )
        )
        meta = session.get_modelmeta()
        self.metadata = ModelMetadata(*(getattr(meta, field.name) for field in fields(ModelMetadata)))

    def run(self, feeds: Mapping[str, object], outputs: Iterable[str] | None) -> list[Any]:
        if (session := self._session) is None:
            raise ClosedError("the model is closed")
        try:
            return list(session.run(outputs, feeds))
        except Exception as error:
            raise from_real(error) from error

    def close(self) -> None:
        self._session = None


def fall_back(refusal: TensmithError, source: SourceLike, name: str, options: SessionOptions) -> RealSession:
    """Raises `refusal` if falling back is off, or is of no help."""
    if (
        not enabled
        or not isinstance(refusal, UnsupportedError | ModelError)
        or isinstance(refusal, NoSuchFile)
    ):
        raise refusal from None
    if (real := real_package.load()) is None:
        refusal.add_note("ONNX Runtime is not installed, so there is nothing to fall back on.")
        raise refusal from None
    try:
        if (seed := current_seed()) is not None:
            real.set_seed(seed)
        session = real.InferenceSession(_real_source(source), _real_options(real, options), [CPU_PROVIDER])
    except Exception as error:
        refusal.add_note(f"ONNX Runtime refuses it too: {error}")
        raise refusal from None
    warnings.warn(f"{name} runs on ONNX Runtime, since Tensmith refused it: {refusal}", stacklevel=3)
    return RealSession(session)


def _real_source(source: SourceLike) -> str | bytes:
    if isinstance(source, ModelProto):
        return bytes(source.SerializeToString())
    return str(Source(source).path) if isinstance(source, str | os.PathLike) else bytes(source)


def _real_options(real: Any, options: SessionOptions) -> Any:
    result = real.SessionOptions()
    for field in fields(options):
        if not field.name.startswith("_") and field.name != "enable_profiling":  # the session keeps the trace
            kind = type(getattr(result, field.name))  # the real enumerations are other classes
            value = getattr(options, field.name)
            setattr(result, field.name, kind(int(value) if isinstance(value, int) else value))
    for key, text in options._entries.items():
        result.add_session_config_entry(key, text)
    for size_name, size in options._sizes.items():
        result.add_free_dimension_override_by_name(size_name, size)
    return result
