"""Hands an open file from a host's first worker to its others."""

import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

ADDRESS_BYTES = 6  # of the abstract address that Linux makes up
_CREDENTIALS = struct.Struct("iII")


def share_descriptor(descriptor: int | None, broadcast: Callable[[bytes], bytes]) -> int:
    """A new descriptor of the file that one worker passes, where the others pass None.

    `broadcast` waits for all the workers, and gives them the first one's bytes. They wait for each other
    nowhere else, so whatever frees them from it after a failure frees them from this.
    """
    with socket.socket(socket.AF_UNIX) as connection:
        if descriptor is not None:
            connection.bind("")  # an abstract address, which leaves no file behind
            connection.listen(socket.SOMAXCONN)
            broadcast(connection.getsockname())
            broadcast(bytes(ADDRESS_BYTES))  # all have connected
            _hand_out(connection, descriptor)
            broadcast(bytes(ADDRESS_BYTES))
            return os.dup(descriptor)
        connection.connect(broadcast(bytes(ADDRESS_BYTES)))
        broadcast(bytes(ADDRESS_BYTES))
        broadcast(bytes(ADDRESS_BYTES))
        [received] = socket.recv_fds(connection, 1, 1)[1]
        os.set_inheritable(received, False)
        return received


def _hand_out(listener: socket.socket, descriptor: int) -> None:
    listener.setblocking(False)
    with suppress(BlockingIOError):
        while True:
            with listener.accept()[0] as peer:
                credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():  # anyone may connect
                    socket.send_fds(peer, [b"\0"], [descriptor])
