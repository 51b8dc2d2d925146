"""Carries a TLS connection's bytes to a session's process and back, since TLS state cannot change process."""

import select
import socket
from contextlib import suppress

from tensmith.remote.wire import Channel, hang_up

_PIECE_BYTES = 256 << 10


def relay(channel: Channel, inner: socket.socket, stall_seconds: float) -> None:
    """Until either end closes. A blocking write is safe, since the two ends never stream at the same time."""
    outer, poll = channel.socket, select.poll()
    outer.settimeout(stall_seconds)
    for end in (outer, inner):
        poll.register(end, select.POLLIN)
    buffer = memoryview(bytearray(_PIECE_BYTES))
    with suppress(OSError):
        while True:
            outward = not channel.buffered and inner.fileno() in dict(poll.poll())
            source, sink = (inner, outer) if outward else (outer, inner)
            if not (count := source.recv_into(buffer)):
                break
            sink.sendall(buffer[:count])
    hang_up(inner)
