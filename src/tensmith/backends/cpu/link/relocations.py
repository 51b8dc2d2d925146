"""Fills the fields through which position-independent code refers to other code, and to constants."""

from typing import NamedTuple

from tensmith.backends.cpu.link.elf import LinkError


class Field(NamedTuple):
    """One relocation, with offsets in an image that will be loaded at a page boundary."""

    kind: int
    place: int
    target: int

    def store_distance(self, image: bytearray, width: int) -> None:
        distance = signed(self.target - self.place, 8 * width)
        image[self.place : self.place + width] = distance.to_bytes(width, "little")

    def unsupported(self) -> LinkError:
        return LinkError(f"an object has a relocation of the unsupported kind {self.kind}")


def add_to_word(image: bytearray, place: int, amount: int) -> None:
    word = int.from_bytes(image[place : place + 4], "little")
    image[place : place + 4] = (word + amount & 0xFFFFFFFF).to_bytes(4, "little")


def signed(value: int, bits: int) -> int:
    """The two's complement of `value` in a field of `bits`."""
    if not -(1 << bits - 1) <= value < 1 << bits - 1:
        raise LinkError(f"the code is too large: a distance of {value} does not fit in {bits} bits")
    return value & (1 << bits) - 1
