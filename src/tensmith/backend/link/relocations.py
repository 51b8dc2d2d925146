"""The relocations that position-independent code uses on x86-64 and AArch64."""

from tensmith.backend.link.elf import LinkError

_X86_64, _AARCH64 = 62, 183

# The width in bytes of those that store a plain distance.
_DISTANCES = {
    (_X86_64, 2): 4,  # PC32
    (_X86_64, 4): 4,  # PLT32
    (_X86_64, 24): 8,  # PC64
    (_AARCH64, 260): 8,  # PREL64
    (_AARCH64, 261): 4,  # PREL32
}
_ADR_PREL_PG_HI21 = 275
_JUMP26, _CALL26 = 282, 283
# ADD_ABS_LO12_NC, then LDST<bits>_ABS_LO12_NC: the offset within a page, and the shift that scales it.
_PAGE_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


def relocate(image: bytearray, machine: int, kind: int, place: int, target: int) -> None:
    """Make the field at `place` refer to `target`. The image must be loaded at a page boundary."""
    if width := _DISTANCES.get((machine, kind)):
        image[place : place + width] = _signed(target - place, 8 * width).to_bytes(width, "little")
        return
    if machine == _AARCH64 and kind == _ADR_PREL_PG_HI21:
        pages = _signed((target >> 12) - (place >> 12), 21)
        field = (pages & 3) << 29 | pages >> 2 << 5
    elif machine == _AARCH64 and kind in _PAGE_OFFSET_SHIFTS:
        field = (target & 0xFFF) >> _PAGE_OFFSET_SHIFTS[kind] << 10
    elif machine == _AARCH64 and kind in (_JUMP26, _CALL26):
        field = _signed((target - place) >> 2, 26)
    else:
        raise LinkError(f"relocation {kind} of ELF machine {machine} is not supported")
    instruction = int.from_bytes(image[place : place + 4], "little")
    image[place : place + 4] = (instruction | field).to_bytes(4, "little")


def _signed(value: int, bits: int) -> int:
    """The two's complement of `value` in a field of `bits`."""
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise LinkError(f"the code is too large: a distance of {value} does not fit in {bits} bits")
    return value & (1 << bits) - 1
