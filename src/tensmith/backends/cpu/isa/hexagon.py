"""Hexagon V66, with 128-byte HVX vectors of integers."""

import struct
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from tensmith.backends.cpu.isa.base import InstructionSet
from tensmith.backends.cpu.link import elf
from tensmith.backends.cpu.link.toolchain import Toolchain, run_tool
from tensmith.backends.llvm.machine import Machine
from tensmith.backends.llvm.target import DotInstruction
from tensmith.base.dtypes import DType, boolean, int32, int64, pointer
from tensmith.base.target import KIB, Target
from tensmith.compiler.backend import Image
from tensmith.ir.expr.dots import DOTS, MIXED_BYTES, SIGNED_BYTES, Dot
from tensmith.ir.expr.scalar import (
    COMPARISONS,
    Const,
    Expr,
    Primitive,
    Temp,
    advance,
    cast,
    operands_first,
    select,
    shuffle,
    smaller,
    splat,
    vector,
)
from tensmith.ir.loop import nodes
from tensmith.ir.loop.builder import Array, Builder

_VECTOR_OPERATIONS = {
    *("add", "sub", "mul", "fma", "neg", "abs", "min", "max", "and", "or", "xor", "shl", "shr"),
    *("cast", "bitcast", *DOTS),
}
_NARROWEST_LANE = 4  # bytes; LLVM pads a vector of narrower integers to fill a register
# Of 32-bit ELF.
_HEADER, _SECTION, _SYMBOL = map(struct.Struct, ("<32xI12xH", "<4xIIIIII12x", "<IIIBBH"))
_C_SOURCE = r"""
/* The general model crashes once it is linked statically. */
#define THREAD_LOCAL __attribute__((tls_model("initial-exec"))) __thread

static int has_feature(const char *name) {
    return !strcmp(name, "hvxv66") || !strcmp(name, "hvx-length128b");
}

#define MEASURES_VECTORS
static int measure_vector(void) {
    static _Alignas(128) char vector[128 + 1];
    memset(vector, 1, sizeof vector);
    /* `v0 = vxor(v0, v0)`, and `vmem(r0) = v0`. */
    __asm__ volatile("r0 = %0\n .word 0x1c20c0e0\n .word 0x2820c000" : : "r"(vector) : "r0", "memory");
    return (int)((char *)memchr(vector, 1, sizeof vector) - vector);
}
"""


class ISA(InstructionSet):
    targets = (Target("hexagon", "hexagon", ("hvxv66", "hvx-length128b"), 128, 32, l1_bytes=16 * KIB),)
    toolchain = Toolchain("hexagon", "hexagon-linux-musl", ("-mcpu=hexagonv66",))
    c_source = _C_SOURCE
    pointer_bytes = 4
    may_abort = True

    @property
    def tune(self) -> str:
        return "hexagonv66" if self.target.tune == "generic" else self.target.tune

    def machine(self) -> Machine:
        # A packet that loads a stack slot and then stores to it gave the load the new value, under QEMU.
        options = ("-slot1-store-slot0-load=false",)
        return Machine("hexagon-unknown-linux-musl", "hexagonv66", self.target.features, options=options)

    def has_vectors_of(self, dtype: DType) -> bool:
        """HVX before v68 has only integers, of at most 32 bits."""
        return dtype.is_integer and dtype.itemsize <= 4

    def lanes(self, dtype: DType) -> int:
        return self.target.vector_bytes // dtype.itemsize if self.has_vectors_of(dtype) else 1

    def legalise(self, function: nodes.Function) -> nodes.Function:
        scalariser = _Scalariser(self)
        spare = nodes.Allocate(scalariser.spare, int64, 1)
        return replace(function, body=(spare, *scalariser.block(function.body)))

    def stack_slot(self, dtype: DType, count: int) -> tuple[int, int]:
        """LLVM reads a whole register even for a shorter vector."""
        slot, whole = super().stack_slot(dtype, count), self.target.vector_bytes
        return (max(count, whole // dtype.itemsize), whole) if slot[1] >= self.lanes(int32) else slot

    def dot_instruction(self, dot: Dot) -> DotInstruction | None:
        name = {MIXED_BYTES: "vrmpybusv", SIGNED_BYTES: "vrmpybv"}.get(dot)
        is_there = name and self.target.vector_bytes == 128
        return DotInstruction(f"hexagon.V6.{name}.acc.128B", "i32") if is_there else None

    def link(self, objects: Sequence[bytes]) -> Image:
        """zig has the divisions and roots that the CPU lacks. The image is a shared object's memory."""
        names = {name for data in objects for name, _, is_global in _symbols(data) if is_global}
        with tempfile.TemporaryDirectory(prefix="tensmith-") as name:
            folder, files = Path(name), [f"{index}.o" for index in range(len(objects))]
            for file, data in zip(files, objects):
                (folder / file).write_bytes(data)
            options = ["-shared", "-nostdlib", "--rtlib=compiler-rt", "-O2", "-o", "image.so"]
            roots = [f"-Wl,-u,{function}" for function in sorted(names)]  # hidden, so they would be dropped
            run_tool([*self.toolchain.zig(), *options, *roots, *files], folder)
            linked = (folder / "image.so").read_bytes()
        image = bytearray()
        for kind, flags, address, offset, size, _ in _sections(linked):
            if kind == elf.RELOCATIONS and size:
                raise elf.LinkError("the generated code needs an address that its image cannot hold")
            if kind == elf.PROGRAM_BITS and flags & elf.ALLOCATED:
                image += bytes(max(address + size - len(image), 0))
                image[address : address + size] = linked[offset : offset + size]
        return Image(bytes(image), {name: address for name, address, _ in _symbols(linked) if name in names})


def _sections(data: bytes) -> list[tuple[int, ...]]:
    table, count = _HEADER.unpack_from(data)
    return [_SECTION.unpack_from(data, table + index * _SECTION.size) for index in range(count)]


def _symbols(data: bytes) -> Iterator[tuple[str, int, bool]]:
    """Each defined symbol's name and address, and whether it is global."""
    sections = _sections(data)
    for kind, _, _, offset, size, strings in sections:
        if kind == elf.SYMBOL_TABLE:
            for label, address, _, info, _, section in _SYMBOL.iter_unpack(data[offset : offset + size]):
                if section != elf.UNDEFINED:
                    start = sections[strings][3] + label
                    yield data[start : data.index(0, start)].decode(), address, info >> 4 != 0


def _copy(source: Array, destination: Array, count: Expr) -> None:
    b = source.builder
    with b.loop(b.index(count, low=None)) as lane:
        destination[lane] = source[lane]


class _Scalariser:
    """Rewrites as scalars the vectors that HVX cannot hold.

    LLVM would do this too, but it aborts on many vectors of booleans, floats and 64-bit integers, and it
    widens a short or masked load into one that reads past the buffer. So it is shown only integer
    arithmetic, and loads and stores of whole registers.
    """

    def __init__(self, isa: ISA) -> None:
        self._isa, self._target = isa, isa.target
        self.spare = Temp("spare", pointer)  # where inactive lanes load and store
        # Each expression's replacement: one expression, or a scalar for each lane.
        self._forms: dict[Expr, Expr | list[Expr]] = {}
        self._sources: dict[Expr, Expr] = {}  # what each split temporary names

    def block(self, block: nodes.Block) -> nodes.Block:
        return tuple(new for statement in block for new in self._statement(statement))

    def _statement(self, statement: nodes.Statement) -> Iterator[nodes.Statement]:
        match statement:
            case nodes.Let(Temp() as result, value) if result.lanes > 1 and not self._fits(result):
                self._forms[result], self._sources[result] = self._form(value), value
            case nodes.Load(result, address, mask) if (
                count := self._part(result, address, mask)
            ) is not None:
                b = Builder("part")
                staged = b.allocate(result.dtype, result.lanes)
                staged.store(0, Const(0, result.dtype, result.lanes))
                _copy(b.array(self._whole(address), result.dtype), staged, count)
                yield from (*b.finish().body, nodes.Load(result, staged.base))
            case nodes.Store(address, value, mask) if (count := self._part(value, address, mask)) is not None:
                b = Builder("part")
                staged = b.allocate(value.dtype, value.lanes)
                staged.store(0, self._whole(value))
                _copy(staged, b.array(self._whole(address), value.dtype), count)
                yield from b.finish().body
            case nodes.Load(result, address, mask) if not self._is_plain(result, address, mask):
                yield from self._load(statement)
            case nodes.Store(address, value, mask) if not self._is_plain(value, address, mask):
                for (place, active), lane in zip(self._places(value, address, mask), self._lanes(value)):
                    if not isinstance(active, Const) or active.value:
                        yield nodes.Store(select(active, place, self.spare), lane)
            case nodes.For() | nodes.While():
                yield replace(statement, body=self.block(statement.body))
            case nodes.If(condition, then, otherwise):
                yield nodes.If(self._whole(condition), self.block(then), self.block(otherwise))
            case nodes.Call():
                arguments = tuple(map(self._whole, statement.arguments))
                yield replace(statement, address=self._whole(statement.address), arguments=arguments)
            case _:
                fields: dict[str, Any] = {
                    name: self._whole(value)
                    for name, value in vars(statement).items()
                    if name != "result" and isinstance(value, Expr)
                }
                yield replace(statement, **fields)

    def _load(self, load: nodes.Load) -> Iterator[nodes.Load]:
        dtype, parts = load.result.dtype, list[Expr]()
        for place, active in self._places(load.result, load.address, load.mask):
            part, is_known = Temp(load.result.name, dtype), isinstance(active, Const)
            parts.append(select(active, part, Const(0, dtype)))
            if parts[-1] is part or not is_known:
                yield nodes.Load(
                    part, select(active, place, self.spare), invariant=load.invariant and is_known
                )
        self._forms[load.result] = parts if load.result.lanes > 1 else parts[0]

    def _part(self, value: Expr, address: Expr, mask: Expr | int | None) -> Expr | None:
        """How many leading lanes of a register an access covers, if it is of that kind.

        A loop takes them through the stack, which is far less code than an access for each lane.
        """
        if address.lanes > 1 or not self._fits(value) or self._is_plain(value, address, mask):
            return None
        if not isinstance(mask, Expr):
            return Const(value.lanes if mask is None else mask, int64)
        match self._sources.get(mask, mask):
            case Primitive(name="lt", arguments=(Primitive(name="iota"), Primitive(name="splat") as limit)):
                return smaller(cast(self._whole(limit.arguments[0]), int64), value.lanes)
        return None

    def _places(self, value: Expr, address: Expr, mask: Expr | int | None) -> Iterator[tuple[Expr, Expr]]:
        """Each lane's address, and whether it is active."""
        places, count = self._lanes(address), value.lanes
        if len(places) == 1:
            places = [advance(places[0], lane, value.dtype.itemsize) for lane in range(count)]
        if isinstance(mask, Expr):
            return zip(places, self._lanes(splat(mask, count)))
        return zip(places, (Const(mask is None or lane < mask, boolean) for lane in range(count)))

    def _fits(self, value: Expr) -> bool:
        lanes, dtype = value.lanes, value.dtype
        is_long = lanes * max(dtype.itemsize, _NARROWEST_LANE) >= self._target.vector_bytes
        return self._isa.has_vectors_of(dtype) and is_long and lanes.bit_count() == 1

    def _is_plain(self, value: Expr, address: Expr, mask: Expr | int | None) -> bool:
        fills = self._fits(value) and value.lanes * value.dtype.itemsize >= self._target.vector_bytes
        return mask is None and address.lanes == 1 and (value.lanes == 1 or fills)

    def _whole(self, value: Expr) -> Expr:
        form = self._form(value)
        if isinstance(form, Expr):
            return form
        return splat(form[0], len(form)) if len(set(form)) == 1 else vector(form)

    def _lanes(self, value: Expr) -> list[Expr]:
        form = self._form(value)
        if not isinstance(form, Expr):
            return form
        if form.lanes == 1 or isinstance(form, Const):
            return [Const(form.value, form.dtype) if isinstance(form, Const) else form] * form.lanes
        return [shuffle([lane], form) for lane in range(form.lanes)]

    def _form(self, value: Expr) -> Expr | list[Expr]:
        for part in operands_first([value], self._forms):
            form = self._primitive(part) if isinstance(part, Primitive) else part
            self._forms[part] = form[0] if isinstance(form, list) and len(form) == 1 else form
        return self._forms[value]

    def _primitive(self, node: Primitive) -> Expr | list[Expr]:
        name, arguments = node.name, node.arguments
        if name in _VECTOR_OPERATIONS and all(map(self._fits, (node, *arguments))):
            return self._on_whole_vectors(node)
        if name == "select" and self._fits(node) and (condition := self._condition(node)) is not None:
            return select(condition, *map(self._whole, arguments[1:]))
        if name == "iota":
            return [Const(lane, node.dtype) for lane in range(node.lanes)]
        columns = [*map(self._lanes, arguments)]
        joined = [lane for column in columns for lane in column]
        match name:
            case "vector" | "splat":
                return joined * (node.lanes // len(joined))
            case "shuffle":
                return [joined[position] for position in node.positions]
            case "any":
                return reduce(or_, joined)
        rows = zip(*(column * (node.lanes // len(column)) for column in columns))
        return [Primitive(name, row, node.dtype, 1) for row in rows]

    def _condition(self, choice: Primitive) -> Expr | None:
        """A choice's condition, if it is one scalar, or compares vectors like those chosen between."""
        condition = choice.arguments[0]
        if condition.lanes == 1:
            return self._whole(condition)
        if isinstance(condition, Primitive) and condition.name in COMPARISONS:
            compared = condition.arguments[0]
            if self._fits(compared) and compared.dtype.bits == choice.dtype.bits:
                return self._on_whole_vectors(condition)
        return None

    def _on_whole_vectors(self, node: Primitive) -> Expr:
        return Primitive(node.name, [*map(self._whole, node.arguments)], node.dtype, node.lanes)
