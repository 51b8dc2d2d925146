"""The relocations that position-independent code uses on x86-64, AArch64 and RISC-V."""

from collections.abc import Sequence

from tensmith.backends.cpu.link.elf import LinkError

_X86_64, _AARCH64, _RISCV = 62, 183, 243

# The width in bytes of those that store a plain distance.
_DISTANCES = {
    (_X86_64, 2): 4,  # PC32
    (_X86_64, 4): 4,  # PLT32
    (_X86_64, 24): 8,  # PC64
    (_AARCH64, 260): 8,  # PREL64
    (_AARCH64, 261): 4,  # PREL32
    (_RISCV, 57): 4,  # 32_PCREL
}
_ADR_PREL_PG_HI21 = 275
_JUMP26, _CALL26 = 282, 283
# ADD_ABS_LO12_NC, then LDST<bits>_ABS_LO12_NC: the offset within a page, and the shift that scales it.
_PAGE_OFFSET_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}
# RISC-V reaches an address with `auipc`, and a later instruction that adds the low twelve bits.
_CALL_PLT, _PCREL_HI20, _PCREL_LO12_I, _PCREL_LO12_S = 19, 23, 24, 25
_ADD32, _SUB32 = 35, 39  # a pair of these makes an entry of a jump table


def relocate_all(image: bytearray, machine: int, fields: Sequence[tuple[int, int, int]]) -> None:
    """Fill one object's fields, each given as its kind, its place and its target."""
    uppers = {place: target for kind, place, target in fields if (machine, kind) == (_RISCV, _PCREL_HI20)}
    for kind, place, target in fields:
        if machine != _RISCV or (machine, kind) in _DISTANCES:
            relocate(image, machine, kind, place, target)
        elif kind in (_PCREL_LO12_I, _PCREL_LO12_S):  # the target is the `auipc`
            low = uppers[target] - target & 0xFFF
            _add(image, place, low << 20 if kind == _PCREL_LO12_I else low >> 5 << 25 | (low & 31) << 7)
        elif kind in (_PCREL_HI20, _CALL_PLT):
            _add(image, place, _signed(target - place + 0x800 >> 12, 20) << 12)
            if kind == _CALL_PLT:
                _add(image, place + 4, (target - place & 0xFFF) << 20)
        elif kind in (_ADD32, _SUB32):
            _add(image, place, target if kind == _ADD32 else -target)
        else:
            raise LinkError(f"relocation {kind} of ELF machine {machine} is not supported")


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
    _add(image, place, field)


def _add(image: bytearray, place: int, amount: int) -> None:
    word = int.from_bytes(image[place : place + 4], "little")
    image[place : place + 4] = (word + amount & 0xFFFFFFFF).to_bytes(4, "little")


def _signed(value: int, bits: int) -> int:
    """The two's complement of `value` in a field of `bits`."""
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise LinkError(f"the code is too large: a distance of {value} does not fit in {bits} bits")
    return value & (1 << bits) - 1
