"""Links objects into one flat image, which runs at any page boundary and imports nothing."""

from collections.abc import Iterable
from dataclasses import dataclass

from tensmith.backends.cpu.link import hexagon
from tensmith.backends.cpu.link.elf import UNDEFINED, LinkError, read_object
from tensmith.backends.cpu.link.relocations import relocate_all

# Starting each section on a cache line keeps a kernel's speed independent of what is linked before it.
_SECTION_ALIGNMENT = 64


@dataclass(frozen=True)
class Image:
    code: bytes
    symbols: dict[str, int]  # each function's offset


def link(objects: Iterable[bytes]) -> Image:
    objects = list(objects)
    if objects and hexagon.is_object(objects[0]):
        return Image(*hexagon.link(objects))
    image = bytearray()
    symbols: dict[str, int] = {}
    placed = []
    for file in map(read_object, objects):
        starts = {}
        for index, section in file.sections.items():
            image += bytes(-len(image) % max(section.alignment, _SECTION_ALIGNMENT))
            starts[index] = len(image)
            image += section.data
        for symbol in file.exports:
            if symbol.name in symbols:
                raise LinkError(f"two generated functions are named '{symbol.name}'")
            symbols[symbol.name] = starts[symbol.section] + symbol.offset
        placed.append((file, starts))
    for file, starts in placed:
        fields = []
        for relocation in file.relocations:
            symbol = relocation.symbol
            if symbol.section != UNDEFINED:
                target = starts[symbol.section] + symbol.offset
            elif symbol.name in symbols:
                target = symbols[symbol.name]
            else:
                user = ", ".join(f"'{export.name}'" for export in file.exports)
                raise LinkError(f"the generated function {user} needs '{symbol.name}', which nothing defines")
            place = starts[relocation.section] + relocation.offset
            fields.append((relocation.kind, place, target + relocation.addend))
        relocate_all(image, file.machine, fields)
    return Image(bytes(image), symbols)
