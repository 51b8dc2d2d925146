"""Drops a client that never finishes its request. Uvicorn times only the silence between requests."""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from tensmith.serving import bodies


class Connection(H11Protocol):
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self._stop_timer()
        self._timer = self.loop.call_later(bodies.PATIENCE_SECONDS, self._close_unless_answering)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _close_unless_answering(self) -> None:
        """It then lacks headers, or the rest of a body that was refused. A route times its own body."""
        if self.conn.our_state not in (h11.SEND_RESPONSE, h11.SEND_BODY):
            self.transport.close()
