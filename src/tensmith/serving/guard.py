"""Turns away a client without the key, and a web page in the user's browser."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tensmith.serving.errors import RefusalError


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, host: str) -> None:
        self._app, self._api_key, self._names = app, api_key, {"localhost", host.lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> RefusalError | None:
        headers = Headers(scope=scope)
        if self._api_key is None:
            if not self._is_ours(headers.get("host", "")):
                message = "the Host header must be an address or localhost, unless the server has an API key"
                return RefusalError(message, "Host", 403)
        elif scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(
                key.encode("latin-1"), self._api_key.encode()
            ):
                return RefusalError("the API key is missing or wrong", status=401, code="invalid_api_key")
        # A page cannot send this type to another site unless that agrees, which this server never does.
        is_json = headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"
        if scope["method"] == "POST" and not is_json:
            return RefusalError("the Content-Type header must be application/json", "Content-Type", 415)
        return None

    def _is_ours(self, host: str) -> bool:
        """A page can make its own name resolve to this machine, and so count as the same site."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False
