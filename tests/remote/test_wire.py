import json
import random
import socket
import struct
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensmith import InputError
from tensmith.remote.errors import Disconnected, ProtocolError
from tensmith.remote.security import Credentials
from tensmith.remote.wire import DATA_LIMITS, Channel, Limits, encode, text_of

# Protocol version 1, as docs/remote.md describes it.
HEADER = b'{"op":"run","model":1,"names":["x"],"arrays":[["int16",[1,2]]]}'
SAMPLE = struct.pack("<IQ", len(HEADER), 4) + HEADER + b"\x01\x00\xff\xff"


class Script:
    """Stands in for a socket, and gives out its bytes in random pieces."""

    def __init__(self, content, chance):
        self._content, self._chance = memoryview(content), chance

    def recv_into(self, target):
        count = min(len(target), len(self._content), self._chance.choice([1, 5, 13, 100, 1 << 20]))
        target[:count], self._content = self._content[:count], self._content[count:]
        return count


def framed(fields, payload=b""):
    header = json.dumps(fields).encode()
    return struct.pack("<IQ", len(header), len(payload)) + header + payload


def test_the_format_is_as_documented():
    assert encode(text_of(op="run", model=1, names=["x"]), [np.array([[1, -1]], np.int16)]) == [SAMPLE]
    proof = Credentials("Jefe", None, False).proof(b"what do ya want for nothing?")
    assert proof == "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"  # RFC 4231, case 2


def test_messages_survive_being_split_anywhere():
    chance, messages = random.Random(0), []
    for _ in range(60):
        shapes = chance.choices([(), (0,), (3, 5), (70_001,)], k=chance.randrange(4))
        arrays = [np.frombuffer(chance.randbytes(2 * int(np.prod(s))), np.int16).reshape(s) for s in shapes]
        messages.append(("\N{SNOWMAN}" * chance.choice([0, 10, 20_000]), arrays))
    stream = b"".join(piece for text, arrays in messages for piece in encode(text_of(op=text), arrays))
    channel = Channel(Script(stream, chance), DATA_LIMITS)
    for text, arrays in messages:
        fields, received = channel.receive()
        assert fields["op"] == text
        for got, sent in zip(received, arrays, strict=True):
            assert_array_equal(got, sent, strict=True)


def mutated(chance):
    if chance.random() < 0.5:
        odd = [None, True, -1, 0, 2, 1.5, 2**62, 10**30, "int16", "object", "V8", "", [], {}, [1] * 65, [[]]]
        shape = chance.choice(
            [chance.choice(odd), chance.choices(odd, k=chance.randrange(4)), [2], [0, 2**58, 4]]
        )
        entry = chance.choice([[chance.choice([*odd, *["int16"] * 16]), shape], chance.choice(odd)])
        return framed(
            {"op": chance.choice(["run", "run", None]), "arrays": chance.choice([[entry], entry])}, b"1234"
        )
    content = bytearray(SAMPLE * 2)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(content))
        content[start : start + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
    return bytes(content)


def test_fuzzed_frames_parse_or_are_refused_within_the_limits():
    chance, limits, outcomes = (
        random.Random(1),
        Limits(4096, 4096),
        {"parsed": 0, "refused": 0, "cut short": 0},
    )
    tracemalloc.start()
    for _ in range(4000):
        channel = Channel(Script(mutated(chance), chance), limits)
        try:
            while True:
                fields, arrays = channel.receive()
                assert type(fields["op"]) is str and all(each.dtype.kind in "biuf" for each in arrays)
                outcomes["parsed"] += 1
        except Disconnected as error:
            outcomes["refused" if isinstance(error, ProtocolError) else "cut short"] += 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert min(outcomes.values()) > 100 and peak < 4 << 20


@pytest.mark.parametrize("header", [b"[" * 100_000, b"9" * 100_000, b"\xff\xfe", b'{"op":1}', b""], ids=len)
def test_awkward_headers_are_refused(header):
    with pytest.raises(ProtocolError, match="malformed"):
        Channel(Script(struct.pack("<IQ", len(header), 0) + header, random.Random(0)), DATA_LIMITS).receive()


def test_an_array_larger_than_its_frame_is_refused_before_allocation():
    lie = framed({"op": "run", "arrays": [["float64", [1 << 50]]]}, b"1234")
    with pytest.raises(ProtocolError, match="do not add up"):
        Channel(Script(lie, random.Random(0)), DATA_LIMITS).receive()


def test_the_sender_keeps_to_the_limits_too():
    with pytest.raises(InputError, match="over the limit"):
        encode(text_of(op="store"), [np.broadcast_to(np.uint8(0), (5 << 30,))])


def test_a_stalled_frame_times_out():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(SAMPLE[:-1])
        channel = Channel(ours, DATA_LIMITS)
        channel.allow(0.02)
        with pytest.raises(ProtocolError, match="stalled"):
            channel.receive()
