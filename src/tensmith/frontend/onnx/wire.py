"""Lifts the weights out of a serialised model, so that they are used where they lie and never copied.

Protobuf's parser copies every field, and reading `raw_data` copies it again. Walking the three messages
that enclose the weights avoids both.
"""

from collections.abc import Callable, Iterator

# Field numbers in onnx.proto: ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def split_weights(model: memoryview) -> tuple[bytes, list[memoryview | None]]:
    """The model without its initializers' `raw_data`, and that of each. Raises ValueError if malformed."""
    weights: list[memoryview | None] = []

    def lift(raw_data: memoryview) -> bytes:
        weights[-1] = raw_data
        return b""

    def tensor(message: memoryview) -> bytes:
        weights.append(None)
        return _rewrite(message, _RAW_DATA, lift)

    return _rewrite(model, _GRAPH, lambda graph: _rewrite(graph, _INITIALIZER, tensor)), weights


def _rewrite(message: memoryview, number: int, change: Callable[[memoryview], bytes]) -> bytes:
    """`message` with `change` applied to the contents of each field that has this number."""
    wanted = number << 3 | _DELIMITED
    pieces: list[bytes | memoryview] = []
    copied = 0
    for tag, start, body, end in _fields(message):
        if tag == wanted:
            contents = change(message[body:end])
            pieces += message[copied:start], _encode(tag), _encode(len(contents)), contents
            copied = end
    return b"".join((*pieces, message[copied:]))


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and the offsets of its start, its contents and its end."""
    end = 0
    while (start := end) < len(message):
        tag, body = _decode(message, start)
        if tag >> 3 == 0:
            raise ValueError("a field has no number")
        if tag & 7 == _VARINT:
            end = _decode(message, body)[1]
        elif tag & 7 == _DELIMITED:
            length, body = _decode(message, body)
            end = body + length
        elif tag & 7 in _FIXED_BYTES:
            end = body + _FIXED_BYTES[tag & 7]
        else:
            raise ValueError("a field has an unknown encoding")
        if end > len(message):
            raise ValueError("a field runs past the end")
        yield tag, start, body, end


def _decode(message: memoryview, offset: int) -> tuple[int, int]:
    """The variable-length integer at `offset`, and the offset after it."""
    value = 0
    for place, byte in enumerate(message[offset : offset + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, offset + place + 1
    raise ValueError("a number has no end")


def _encode(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode(value >> 7)
