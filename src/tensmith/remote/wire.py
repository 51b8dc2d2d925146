"""Frames: a prefix of two lengths, a JSON header, and the bytes of the arrays that the header lists."""

import json
import math
import socket
import ssl
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.base.errors import InputError
from tensmith.remote.errors import Disconnected, ProtocolError

T = TypeVar("T")
Fields = dict[str, Any]
Message = tuple[Fields, list[NDArray[Any]]]
Frame = list[Any]  # buffers, to be sent in order
_Layout = tuple[tuple[np.dtype[Any], tuple[int, ...], int], ...]  # each array's type, shape and bytes


@dataclass(frozen=True)
class Limits:
    header_bytes: int
    payload_bytes: int


STRANGER_LIMITS = Limits(1 << 10, 0)
CONTROL_LIMITS = Limits(1 << 20, 0)
DATA_LIMITS = Limits(64 << 20, 4 << 30)

_PREFIX = struct.Struct("<IQ")
_PREFIX_BYTES = _PREFIX.size
_BUFFER_BYTES = 64 << 10
_REMEMBERED_BYTES = 2048  # a loop repeats its headers, and parsing one costs as much as a small model's run
_MAX_RANK = 64  # NumPy's


def field(fields: Fields, name: str, kind: type[T]) -> T:
    value = fields.get(name)
    if type(value) is not kind:
        raise ProtocolError(f"a malformed message: '{name}' must be of type {kind.__name__}")
    return value


def seconds_field(fields: Fields, name: str) -> float:
    if not 0 <= (value := field(fields, name, float)) < math.inf:
        raise ProtocolError(f"a malformed message: '{name}' must be a finite number of seconds")
    return value


def text_of(**fields: object) -> str:
    """A header but for its list of arrays. Callers that repeat a message keep this."""
    return json.dumps(fields, separators=(",", ":"))


def encode(text: str, arrays: Sequence[NDArray[Any]] = (), limits: Limits = DATA_LIMITS) -> Frame:
    """The arrays must have tensor types, in this machine's byte order."""
    start = _remembered_start if len(text) <= _REMEMBERED_BYTES else _start
    head, payload = start(text, *[(array.dtype, array.shape) for array in arrays])
    if payload > limits.payload_bytes or len(head) - _PREFIX_BYTES > limits.header_bytes:
        raise InputError(_oversized(len(head) - _PREFIX_BYTES, payload, limits))
    if payload > _BUFFER_BYTES:
        return [head, *(_bytes_of(np.ascontiguousarray(array)) for array in arrays if array.size)]
    for array in arrays:
        head += array.tobytes()
    return [head]


def _start(text: str, *types: tuple[np.dtype[Any], tuple[int, ...]]) -> tuple[bytes, int]:
    if types:
        listed = text_of(arrays=[(dtype.name, shape) for dtype, shape in types])
        text = f"{text[:-1]},{listed[1:]}"
    payload = sum(dtype.itemsize * math.prod(shape) for dtype, shape in types)
    return _PREFIX.pack(len(text), payload) + text.encode(), payload


def _parse(header: bytes) -> tuple[Fields, _Layout, int]:
    try:
        fields = json.loads(header.decode())
    except (ValueError, RecursionError):
        raise ProtocolError("a malformed message: its header is not JSON") from None
    if type(fields) is not dict:
        raise ProtocolError("a malformed message: its header is not an object")
    field(fields, "op", str)
    layout = tuple(map(_array_layout, field(fields, "arrays", list))) if "arrays" in fields else ()
    return fields, layout, sum(size for _, _, size in layout)


def _array_layout(entry: object) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    match entry:
        case [str(name), list(shape)] if (
            name in TENSOR_DTYPES
            and len(shape) <= _MAX_RANK
            and all(type(size) is int and 0 <= size < 1 << 59 for size in shape)
            and math.prod(size or 1 for size in shape) < 1 << 59  # or NumPy refuses even an empty array
        ):
            dtype = TENSOR_DTYPES[name].numpy
            return dtype, tuple(shape), dtype.itemsize * math.prod(shape)
    raise ProtocolError("a malformed message: an array has no valid type and shape")


_remembered_start = lru_cache(256)(_start)
_remembered_parse = lru_cache(256)(_parse)


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data  # bfloat16 has no buffer format of its own


def _oversized(header: int, payload: int, limits: Limits) -> str:
    if header > limits.header_bytes:
        return f"a message's header of {header:,} bytes is over the limit of {limits.header_bytes:,}"
    return f"a message's {payload:,} bytes of arrays are over the limit of {limits.payload_bytes:,}"


def _lost(error: OSError) -> Disconnected:
    if isinstance(error, TimeoutError | BlockingIOError):
        return ProtocolError("a message stalled")
    return Disconnected(f"the connection was lost: {error.strerror or error}")


class Channel:
    """A socket that carries frames, for one thread at a time. Every failure is a `Disconnected`."""

    def __init__(self, connection: socket.socket, limits: Limits) -> None:
        self.socket, self.limits = connection, limits
        self._deadline: float | None = None
        self._view = memoryview(bytearray(_BUFFER_BYTES))
        self._start = self._end = 0

    @property
    def encrypted(self) -> bool:
        return isinstance(self.socket, ssl.SSLSocket)

    @property
    def buffered(self) -> bool:
        """Whether there are bytes to read that polling the socket would not show."""
        return self._start < self._end or (
            isinstance(self.socket, ssl.SSLSocket) and self.socket.pending() > 0
        )

    def allow(self, seconds: float | None) -> None:
        """Set one deadline for all that follows, which a peer cannot put off by trickling bytes."""
        self._deadline = None if seconds is None else time.monotonic() + seconds
        self.socket.settimeout(seconds)

    def limit_pauses(self, seconds: float) -> None:
        """Wait for a frame for ever, but not within one. Unlike a deadline, this costs no system calls."""
        self.allow(None)
        interval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, interval)

    def send(self, **fields: object) -> None:
        self.send_frame(encode(text_of(**fields), (), self.limits))

    def send_frame(self, frame: Frame) -> None:
        try:
            for piece in frame:
                if self._deadline is not None:
                    self._apply(self._deadline)
                self.socket.sendall(piece)
        except OSError as error:
            raise _lost(error) from None

    def receive(self) -> Message:
        """The next message. Its arrays are new, but its fields may be shared and must not be changed."""
        view = self._view
        if self._start == self._end:
            self._start, self._end = 0, self._receive_some(view, between_frames=True)
        if self._end - self._start < _PREFIX_BYTES:
            self._fill(_PREFIX_BYTES)
        header_bytes, payload = _PREFIX.unpack_from(view, self._start)
        if header_bytes > self.limits.header_bytes or payload > self.limits.payload_bytes:
            raise ProtocolError(_oversized(header_bytes, payload, self.limits))
        start = self._start = self._start + _PREFIX_BYTES
        if (end := start + header_bytes) <= self._end:
            header, self._start = view[start:end].tobytes(), end
        else:
            header = self.read(header_bytes)
        fields, layout, listed = (_remembered_parse if header_bytes <= _REMEMBERED_BYTES else _parse)(header)
        if listed != payload:
            raise ProtocolError("a malformed message: its arrays do not add up to its length")
        arrays: list[NDArray[Any]] = []
        for dtype, shape, size in layout:
            if size <= self._end - self._start:
                arrays.append(np.ndarray(shape, dtype, view, self._start).copy())
                self._start += size
            else:
                arrays.append(self._read_array(dtype, shape))
        return fields, arrays

    def read(self, size: int) -> bytes:
        """Exactly `size` bytes, with no reading ahead."""
        return self._read_array(np.dtype(np.uint8), (size,)).tobytes()

    def shutdown(self) -> None:
        """End the connection for every copy of the socket, and wake whoever waits. Any thread may call it."""
        hang_up(self.socket)

    def close(self) -> None:
        self.socket.close()

    def _read_array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        try:
            array = np.empty(shape, dtype)  # its pages are only taken as bytes arrive
        except MemoryError:
            raise ProtocolError(f"there is not enough memory for an array of shape {shape}") from None
        target = _bytes_of(array)
        done = min(len(target), self._end - self._start)
        target[:done] = self._view[self._start : self._start + done]
        self._start += done
        while done < len(target):
            done += self._receive_some(target[done:])
        return array

    def _fill(self, size: int) -> None:
        rest = self._view[self._start : self._end].tobytes()
        self._start, self._end, self._view[: len(rest)] = 0, len(rest), rest
        while self._end < size:
            self._end += self._receive_some(self._view[self._end :])

    def _receive_some(self, target: memoryview, between_frames: bool = False) -> int:
        while True:
            try:
                if self._deadline is not None:
                    self._apply(self._deadline)
                if count := self.socket.recv_into(target):
                    return count
                raise Disconnected("the connection was lost: the other end closed it")
            except OSError as error:
                if not (between_frames and isinstance(error, BlockingIOError)):
                    raise _lost(error) from None

    def _apply(self, deadline: float) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self.socket.settimeout(left)


def hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        # Not `SSLSocket`'s own method, which would pull the TLS state from under another thread.
        socket.socket.shutdown(connection, socket.SHUT_RDWR)
