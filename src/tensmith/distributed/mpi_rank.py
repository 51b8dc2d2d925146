"""The life of a worker that `mpiexec` started.

It takes commands over sockets of its own to the controller, since a rank that waits in MPI spins.
"""

import json
import os
import re
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensmith.collectives.communicator import Communicator
from tensmith.collectives.memory import SharedMemory
from tensmith.distributed.cluster import ClusterCommunicator
from tensmith.distributed.cores import claim_cores, thread_share
from tensmith.distributed.descriptors import share_descriptor
from tensmith.distributed.launcher import Settings
from tensmith.distributed.links import Links
from tensmith.distributed.server import WorkerSetup, serve
from tensmith.distributed.wire import Wire

TOKEN_BYTES = 32
GREETING = struct.Struct(f"<{TOKEN_BYTES}sIB")  # the token, the rank, and which of its links this is
_CONNECT_SECONDS = 20
# A host that has lost power closes nothing. These notice it in about 20 seconds.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 5}
_MPI_SEGMENT = re.compile(r"/dev/shm/(?:mpich_|sm_segment\.|vader_segment\.)\S+$", re.MULTILINE)


def main(count: int) -> None:
    import mpi4py

    mpi4py.rc.thread_level, mpi4py.rc.finalize = "funneled", False
    from mpi4py import MPI

    world = MPI.COMM_WORLD.Dup()  # users' own MPI messages stay apart
    local = world.Split_type(MPI.COMM_TYPE_SHARED, key=world.rank)
    world.Barrier()
    _unlink_mpi_segments()
    if world.size != count:
        sys.exit(f"MPI has {world.size} ranks, not {count}: does mpiexec belong to the MPI that mpi4py uses?")
    # The invitation comes on standard input, because anyone can read a command line.
    invitation = world.bcast(sys.stdin.readline() if world.rank == 0 else None)
    if not invitation:
        sys.exit("the controller is gone, or mpiexec does not pass its standard input to rank 0")
    leaders = world.allgather(local.bcast(world.rank))
    numbers = {leader: number for number, leader in enumerate(sorted(set(leaders)))}
    memory = _host_memory(local)
    affinities = local.allgather(cpus := os.sched_getaffinity(0))
    sharers = [rank for rank, theirs in enumerate(affinities) if theirs == cpus]  # mpiexec may have bound us
    links = _connect_to_controller(world.rank, **json.loads(invitation))
    links.die_with_controller()

    def set_up(settings: Settings) -> WorkerSetup:
        threads = thread_share(len(sharers), settings.threads)
        claim_cores(sharers.index(local.rank), len(sharers), threads)
        communicator = Communicator(memory, local.rank, settings.algorithms, hosts=len(numbers))
        if len(numbers) == 1:
            return WorkerSetup(communicator, memory, threads)
        hosts = [numbers[leader] for leader in leaders]
        return WorkerSetup(
            ClusterCommunicator(communicator, Wire(world, memory), range(count), hosts), memory, threads
        )

    if serve(links, set_up):
        MPI.Finalize()
    links.close()


def tune_connection(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _unlink_mpi_segments() -> None:
    """Every rank has mapped them by now. MPI would remove the files at its end, but not after a kill."""
    for path in set(_MPI_SEGMENT.findall(Path("/proc/self/maps").read_text(errors="replace"))):
        with suppress(OSError):
            os.unlink(path)


def _host_memory(local: Any) -> SharedMemory:
    def broadcast(data: bytes) -> bytes:
        local.Barrier()
        return bytes(local.bcast(data))

    if local.rank == 0:
        memory = SharedMemory.create(local.size)
        os.close(share_descriptor(memory.descriptor, broadcast))
    else:
        descriptor = share_descriptor(None, broadcast)
        memory = SharedMemory.attach(descriptor)
        os.close(descriptor)
    return memory


def _connect_to_controller(rank: int, address: str, port: int, token: str) -> Links:
    connections = []
    try:
        for which in range(Links.COUNT):
            connections.append(socket.create_connection((address, port), _CONNECT_SECONDS))
            tune_connection(connections[-1])
            connections[-1].sendall(GREETING.pack(bytes.fromhex(token), rank, which))
    except OSError as error:
        sys.exit(
            f"worker {rank} on {socket.gethostname()} cannot reach the controller at {address} ({error}): "
            f"pass MpiSession an `address` of the controller that it can reach"
        )
    return Links(*connections)
