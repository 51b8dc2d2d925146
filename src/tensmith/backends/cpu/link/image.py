"""Links objects into one flat image, which runs at any page boundary and imports nothing."""

from collections.abc import Callable, Iterable

from tensmith.backends.cpu.link.elf import UNDEFINED, LinkError, read_object
from tensmith.backends.cpu.link.relocations import Field
from tensmith.compiler.backend import Image

# Starting each section on a cache line keeps a kernel's speed independent of what is linked before it.
_SECTION_ALIGNMENT = 64


def link(objects: Iterable[bytes], relocate: Callable[[bytearray, list[Field]], None]) -> Image:
    """`relocate` fills the fields of one object."""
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
            fields.append(Field(relocation.kind, place, target + relocation.addend))
        relocate(image, fields)
    return Image(bytes(image), symbols)
