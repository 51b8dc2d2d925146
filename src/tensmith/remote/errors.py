"""The kinds of `RemoteError`, and how an error crosses the wire."""

from typing import Any

from tensmith.base.errors import (
    ClosedError,
    InputError,
    ModelError,
    RemoteError,
    TensmithError,
    UnsupportedError,
)


class Disconnected(RemoteError):
    """A connection could not be made, or has ended. Trying again may help."""


class ProtocolError(Disconnected):
    """The peer broke the protocol, so nothing more that it sends can be read."""


class DeviceLost(RemoteError):
    """Raised by a device that can serve no more requests. It ends the session."""


class DeviceBusy(RemoteError):
    """Another session holds the device."""


# Code that handles a local model's errors handles a remote one's too.
class RemoteInputError(RemoteError, InputError): ...


class RemoteModelError(RemoteError, ModelError): ...


class RemoteUnsupportedError(RemoteError, UnsupportedError): ...


class RemoteClosedError(RemoteError, ClosedError): ...


_KINDS: dict[str, tuple[type[TensmithError], type[RemoteError]]] = {
    "input": (InputError, RemoteInputError),
    "model": (ModelError, RemoteModelError),
    "unsupported": (UnsupportedError, RemoteUnsupportedError),
    "closed": (ClosedError, RemoteClosedError),
    "busy": (DeviceBusy, DeviceBusy),
}


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, TensmithError) else f"{type(error).__name__}: {error}"


def error_fields(error: Exception) -> dict[str, Any]:
    kind = next((name for name, (local, _) in _KINDS.items() if isinstance(error, local)), "other")
    return {"op": "error", "kind": kind, "message": explain(error)}


def error_from(fields: dict[str, Any]) -> RemoteError:
    _, kind = _KINDS.get(str(fields.get("kind")), (None, RemoteError))
    return kind(str(fields.get("message")))
