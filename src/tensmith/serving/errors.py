"""OpenAI's error objects."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from tensmith.base.errors import ContextLengthError, InputError, UnsupportedError

_log = logging.getLogger("tensmith.serving")
_HEADERS = {408: {"Connection": "close"}, 429: {"Retry-After": "1"}}


class RefusalError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def client_gone() -> RefusalError:
    return RefusalError("the client has gone", status=499)


def queue_full(room: int) -> RefusalError:
    return RefusalError(f"the queue is full, with {room} requests", status=429, code="queue_full")


def other_model(served: str) -> RefusalError:
    return RefusalError(f"this server has only the model {served!r}", "model", 404, "model_not_found")


def refusal_of(error: Exception) -> RefusalError:
    match error:
        case RefusalError():
            return error
        case HTTPException():
            return RefusalError(error.detail, status=error.status_code)
        case InputError() | UnsupportedError():
            is_long = isinstance(error, ContextLengthError)
            return RefusalError(str(error), code="context_length_exceeded" if is_long else None)
    _log.error("a request failed", exc_info=error)
    return RefusalError(f"the server failed with {type(error).__name__}; its log has more", status=500)
