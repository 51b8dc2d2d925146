"""Races a remote session against a bare socket, over loopback: `python -m benchmarks.remote`.

Both talk to another process, and take turns, so that each ratio compares neighbouring moments.

Uploads are raced twice. Some hypervisors take back a guest's free memory, and the first write to such a page
costs more than the whole transfer, which a bare socket that stores nothing never pays. So the second race
first writes and deletes a larger file. The exit status judges the calls, that race and the memory.
"""

import multiprocessing
import os
import re
import secrets
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx

from tensmith import remote

Address = tuple[str, int]

MIB = 1 << 20
UPLOAD_BYTES = 256 * MIB
ROUNDS, CALLS, UPLOADS = 11, 1000, 7
MAX_CALL_RATIO, MIN_UPLOAD_RATIO, MAX_GROWTH_BYTES = 5.0, 0.5, 32 * MIB
TINY = '<ir_version: 10, opset_import: ["" : 20]> g (float[8] x) => (float[8] y) { y = Add(x, x) }'


def bare_peer(listener: socket.socket) -> None:
    """Echoes on its first connection. On each later one it discards an upload, and says when it has."""
    with listener.accept()[0] as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while message := connection.recv(64):
            connection.sendall(message)
    buffer = bytearray(MIB)
    while True:
        with listener.accept()[0] as connection:
            while connection.recv_into(buffer):
                pass
            connection.sendall(b"!")


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def race_calls(session: remote.Session, peer: Address) -> list[tuple[float, float]]:
    model, feeds = session.compile(onnx.parser.parse_model(TINY)), {"x": np.arange(8, dtype=np.float32)}
    assert np.array_equal(model.run(feeds)[0], 2 * feeds["x"])
    message = feeds["x"].tobytes()
    with socket.create_connection(peer) as bare:
        bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def echo() -> None:
            bare.sendall(message)
            bare.recv(64)

        def median(action: Callable[[], object]) -> float:
            return statistics.median(seconds(action) for _ in range(CALLS))

        return [(median(lambda: model.run(feeds)), median(echo)) for _ in range(ROUNDS)]


def race_uploads(session: remote.Session, peer: Address, path: Path, warm: bool) -> list[tuple[float, float]]:
    """The bare socket sends from memory and stores nothing. The session reads a file and writes another."""
    block = os.urandom(MIB)

    def send_bare() -> None:
        with socket.create_connection(peer) as bare:
            for _ in range(UPLOAD_BYTES // MIB):
                bare.sendall(block)
            bare.shutdown(socket.SHUT_WR)
            bare.recv(1)

    def upload() -> None:
        assert session.upload(path, progress=False) == UPLOAD_BYTES  # so the cache did not have it

    times = []
    with path.open("wb", buffering=0) as file:
        fill(file, block, UPLOAD_BYTES)
        os.fsync(file.fileno())
        for _ in range(UPLOADS):
            os.pwrite(file.fileno(), os.urandom(16), 0)
            if warm:
                with tempfile.TemporaryFile(buffering=0) as filler:
                    fill(filler, block, 2 * UPLOAD_BYTES)
            ours = seconds(upload)
            time.sleep(0.3)  # the server is still freeing what its cache evicted
            times.append((ours, seconds(send_bare)))
    return times


def fill(file: BinaryIO, block: bytes, size: int) -> None:
    for _ in range(size // len(block)):
        file.write(block)


def report_uploads(title: str, times: list[tuple[float, float]]) -> float:
    rate, bare_rate = (UPLOAD_BYTES / MIB / statistics.median(each) for each in zip(*times))
    ratios = [bare / ours for ours, bare in times]
    ratio, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"upload  {rate:.0f} MiB/s, bare {bare_rate:.0f}: {ratio:.2f} of it ({spread}), {title}")
    return ratio


def memory(pid: int, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def reset_peak(pid: int) -> int:
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return memory(pid, "VmRSS")


def main() -> int:
    token = secrets.token_hex(16)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = listener.getsockname()
        multiprocessing.get_context("fork").Process(target=bare_peer, args=(listener,), daemon=True).start()
    with (
        tempfile.TemporaryDirectory() as folder,
        remote.Server(port=0, token=token) as server,
        remote.connect(server.address, token=token) as session,
    ):
        calls = race_calls(session, peer)
        before = {pid: reset_peak(pid) for pid in (os.getpid(), session.pid)}
        cold, warm = (race_uploads(session, peer, Path(folder, "upload"), warm) for warm in (False, True))
        growth = [memory(pid, "VmHWM") - resident for pid, resident in before.items()]
    call, echo = (1e6 * statistics.median(each) for each in zip(*calls))
    call_ratio = statistics.median(ours / bare for ours, bare in calls)
    print(f"call    {call:.1f} us, bare {echo:.1f} us: {call_ratio:.2f} times it")
    report_uploads("into memory as it is found", cold)
    upload_ratio = report_uploads("into memory that was just in use", warm)
    print(f"memory  the client grew by {growth[0] / MIB:.1f} MiB, and the session by {growth[1] / MIB:.1f}")
    return call_ratio > MAX_CALL_RATIO or upload_ratio < MIN_UPLOAD_RATIO or max(growth) > MAX_GROWTH_BYTES


if __name__ == "__main__":
    sys.exit(main())
