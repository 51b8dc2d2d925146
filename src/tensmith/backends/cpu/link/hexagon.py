"""Links Hexagon's objects with zig, whose runtime has the divisions and square roots that the CPU lacks."""

import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensmith.backends.cpu.link.elf import UNDEFINED, LinkError
from tensmith.backends.cpu.link.toolchain import run_tool, zig_compiler

_HEXAGON = 164
_HEADER = struct.Struct("<18xH12xI12xH")
_SECTION = struct.Struct("<4xIIIIII12x")
_SYMBOL = struct.Struct("<IIIBBH")
_PROGRAM_BITS, _SYMBOL_TABLE, _RELOCATIONS = 1, 2, 4
_ALLOCATED = 2


def is_object(data: bytes) -> bool:
    return data.startswith(b"\x7fELF\x01\x01") and _HEADER.unpack_from(data)[0] == _HEXAGON


def link(objects: Sequence[bytes]) -> tuple[bytes, dict[str, int]]:
    """The flat image, and each function's offset. It is a shared object's memory, with nothing to patch."""
    names = {name for data in objects for name, _, is_global in _symbols(data) if is_global}
    with tempfile.TemporaryDirectory(prefix="tensmith-") as name:
        folder, files = Path(name), [f"{index}.o" for index in range(len(objects))]
        for file, data in zip(files, objects):
            (folder / file).write_bytes(data)
        options = ["-shared", "-nostdlib", "--rtlib=compiler-rt", "-O2", "-o", "image.so"]
        roots = [f"-Wl,-u,{function}" for function in sorted(names)]  # hidden, so they would be dropped
        run_tool([*zig_compiler("hexagon"), *options, *roots, *files], folder)
        linked = (folder / "image.so").read_bytes()
    image = bytearray()
    for kind, flags, address, offset, size, _ in _sections(linked):
        if kind == _RELOCATIONS and size:
            raise LinkError("the generated code needs a function or an address that its image cannot hold")
        if kind == _PROGRAM_BITS and flags & _ALLOCATED:
            image += bytes(max(address + size - len(image), 0))
            image[address : address + size] = linked[offset : offset + size]
    return bytes(image), {name: address for name, address, _ in _symbols(linked) if name in names}


def _sections(data: bytes) -> list[tuple[int, ...]]:
    _, table, count = _HEADER.unpack_from(data)
    return [_SECTION.unpack_from(data, table + index * _SECTION.size) for index in range(count)]


def _symbols(data: bytes) -> Iterator[tuple[str, int, bool]]:
    """Each defined symbol's name and address, and whether it is global."""
    sections = _sections(data)
    for kind, _, _, offset, size, strings in sections:
        if kind == _SYMBOL_TABLE:
            for label, address, _, info, _, section in _SYMBOL.iter_unpack(data[offset : offset + size]):
                if section != UNDEFINED:
                    start = sections[strings][3] + label
                    yield data[start : data.index(0, start)].decode(), address, info >> 4 != 0
