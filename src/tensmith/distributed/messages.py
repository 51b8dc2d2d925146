"""What the controller and a worker say to each other. Both ends always run the same release."""

import struct
from enum import IntEnum, auto
from io import BufferedReader
from typing import NamedTuple

from tensmith.distributed.payloads import LARGE_BYTES, Body, blank

HEADER = struct.Struct("<BIQQ")  # kind, group, number, the body's length


class Kind(IntEnum):
    # Commands, which a worker takes in order. The body is a packed `(function, arguments, keywords)`.
    START = auto()  # the body is the worker's settings instead; answered like ASK
    CALL = auto()  # keep the result as value `number`, unless that is 0. Skipped after a failure
    STORE = auto()  # the same, but never skipped, so it must not involve other workers
    ASK = auto()  # wait for the rest of the group, then answer ticket `number` with the result
    RECOVER = auto()  # leave a failure behind and enter epoch `number`, together with all other workers
    FINISH = auto()
    # Replies.
    ANSWER = auto()
    SKIPPED = auto()  # in place of an answer
    FAILED = auto()  # in epoch `number`. The body is a packed `Failure`
    ARRIVED = auto()  # at a barrier of all workers, which `Alarm.GO` ends
    PROGRESS = auto()


class Alarm(IntEnum):
    """Single bytes that overtake the queue of commands."""

    ABORT = auto()
    GO = auto()
    REPORT_PROGRESS = auto()


class Message(NamedTuple):
    kind: Kind
    group: int = 0
    number: int = 0
    body: Body = b""

    def header(self) -> bytes:
        return HEADER.pack(self.kind, self.group, self.number, len(self.body))


class Failure(NamedTuple):
    summary: str
    traceback: str
    is_victim: bool  # of another worker's failure, which aborted its collective


def read_message(stream: BufferedReader) -> Message:
    if len(header := stream.read(HEADER.size)) == HEADER.size:
        kind, group, number, length = HEADER.unpack(header)
        body = memoryview(bytearray(length)) if length < LARGE_BYTES else blank(length)
        if stream.readinto(body) == length:
            return Message(Kind(kind), group, number, body)
    raise ConnectionResetError("the other end has hung up")
