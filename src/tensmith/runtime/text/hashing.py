"""MurmurHash3 of 32 bits, with which scikit-learn's hashers choose a column."""

import struct

_MASK = 0xFFFF_FFFF


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _MASK


def _scrambled(word: int) -> int:
    return _rotated(word * 0xCC9E_2D51 & _MASK, 15) * 0x1B87_3593 & _MASK


def murmur3(data: bytes, seed: int) -> int:
    state, words = seed & _MASK, len(data) // 4
    for word in struct.unpack_from(f"<{words}I", data):
        state = (_rotated(state ^ _scrambled(word), 13) * 5 + 0xE654_6B64) & _MASK
    state ^= _scrambled(int.from_bytes(data[4 * words :], "little")) ^ len(data) & _MASK
    for shift, factor in ((16, 0x85EB_CA6B), (13, 0xC2B2_AE35)):
        state = (state ^ state >> shift) * factor & _MASK
    return state ^ state >> 16
