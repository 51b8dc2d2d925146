"""ONNX Runtime's exceptions. Each is also one of Tensmith's, so a handler for either catches it."""

import os
from functools import cache
from types import ModuleType

from tensmith.api.sources import Source, SourceLike
from tensmith.base.errors import InputError, ModelError, TensmithError, UnsupportedError
from tensmith.ort.real_package import loaded_extension

__all__ = [
    "DeviceReset",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoadCanceled",
    "ModelLoaded",
    "ModelRequiresCompilation",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]


class Fail(TensmithError): ...


class InvalidArgument(InputError): ...


class NoSuchFile(ModelError): ...


class InvalidProtobuf(ModelError): ...


class InvalidGraph(ModelError): ...


class NotImplemented(UnsupportedError): ...


# Programs name these in their handlers. Only a session that fell back on ONNX Runtime raises them.
class RuntimeException(TensmithError): ...


class NoModel(ModelError): ...


class EngineError(TensmithError): ...


class ModelLoaded(TensmithError): ...


class EPFail(TensmithError): ...


class ModelLoadCanceled(TensmithError): ...


class ModelRequiresCompilation(TensmithError): ...


class NotFound(TensmithError): ...


class DeviceReset(TensmithError): ...


# Where ONNX Runtime's class is one of Python's, or depends on the operator at fault, an error is all of them.
class MissingInput(InvalidArgument, ValueError): ...


class WrongSource(InvalidArgument, TypeError): ...


class InvalidCall(InvalidArgument, RuntimeError): ...


class OperatorFailed(Fail, InvalidArgument, RuntimeException): ...


class MalformedGraph(InvalidGraph, Fail): ...


class Refused(NotImplemented, Fail): ...


def raised(kind: type[TensmithError], message: object) -> TensmithError:
    """If the real package is loaded too, a program may hold its classes, so the error is also one of them."""
    extension = loaded_extension()
    return (kind if extension is None else _with_real_bases(kind, extension))(str(message))  # type: ignore[arg-type]


@cache
def _with_real_bases(kind: type[TensmithError], extension: ModuleType) -> type[TensmithError]:
    names = [base.__name__ for base in kind.__mro__ if base.__name__ in __all__]
    bases = [getattr(extension, name) for name in names if hasattr(extension, name)]
    members = {"__module__": __name__, "__reduce__": lambda error: (kind, error.args)}
    return type(kind.__name__, (kind, *bases), members)


def load_error(error: TensmithError, source: SourceLike) -> TensmithError:
    """What to raise for an error in opening `source`."""
    if isinstance(error, InputError) and not isinstance(source, str | bytes | os.PathLike):
        return raised(InvalidArgument if hasattr(source, "graph") else WrongSource, error)
    if not isinstance(error, ModelError):
        return run_error(error)
    try:
        opened = Source(source)
    except TensmithError:  # it could not be downloaded
        return raised(NoSuchFile, error)
    if opened.path and not os.path.exists(opened.path):
        return raised(NoSuchFile, error)
    try:
        opened.read()
    except TensmithError:
        return raised(InvalidProtobuf, error)
    return raised(MalformedGraph, error)


def run_error(error: TensmithError) -> TensmithError:
    if isinstance(error, Fail | InvalidArgument):
        return error
    if isinstance(error, InputError):
        if str(error).startswith("missing input"):
            return raised(MissingInput, error)
        is_of_call = str(error).startswith(("input", "unknown ", "outputs ", "threads ", "shapes "))
        return raised(InvalidArgument if is_of_call else OperatorFailed, error)
    kinds = {UnsupportedError: Refused, ModelError: MalformedGraph, TensmithError: Fail}
    return raised(kinds[type(error)], error) if type(error) in kinds else error


def from_real(error: Exception) -> TensmithError:
    """For what the real engine raised."""
    name = type(error).__name__
    other = MissingInput if isinstance(error, ValueError) else InvalidCall
    return raised(globals()[name] if name in __all__ else other, error)
