"""RV64GC, with the vectors of RVV 1.0."""

from collections.abc import Sequence
from dataclasses import replace

from tensmith.backends.cpu.isa.base import InstructionSet
from tensmith.backends.cpu.link.relocations import Field, add_to_word, signed
from tensmith.backends.cpu.link.toolchain import Toolchain
from tensmith.backends.llvm.expressions import ExpressionWriter
from tensmith.backends.llvm.machine import Machine
from tensmith.base.dtypes import int32, int64, uint64
from tensmith.base.target import Target, named_cpu
from tensmith.ir.expr.scalar import Primitive, cast, primitive, select

_LEVEL = Target("riscv64", "riscv64", ("v",), 16, 31)  # v0 holds the mask
_RV64GC = ("m", "a", "f", "d", "c")
# Code reaches an address with `auipc`, and a later instruction that adds the low twelve bits.
_CALL_PLT, _PCREL_HI20, _PCREL_LO12_I, _PCREL_LO12_S, _PCREL_32 = 19, 23, 24, 25, 57
_ADD32, _SUB32 = 35, 39  # a pair of these makes an entry of a jump table
_C_SOURCE = r"""
static int has_feature(const char *name) { return !strcmp(name, "v"); }

#define MEASURES_VECTORS
static int measure_vector(void) {
    long bytes;
    /* `vsetivli zero, 1, e8`, which the drafts before RVV 1.0 lack, and then a read of `vlenb`. */
    __asm__ volatile(".word 0xcc00f057\n csrr %0, 0xc22" : "=r"(bytes));
    return (int)bytes;
}
"""


class ISA(InstructionSet):
    targets = _LEVEL, replace(named_cpu(_LEVEL, "spacemit-x60", 32, 512), vector_bytes=32)
    toolchain = Toolchain("riscv64", "riscv64-linux-gnu.2.27")
    c_source = _C_SOURCE
    has_rounding = True
    custom = ("cast",)

    def machine(self) -> Machine:
        features = self.target.features
        # The least length of a vector: the code is right on any CPU whose vectors are no shorter.
        length = (f"zvl{8 * self.target.vector_bytes}b",) if "v" in features else ()
        return Machine("riscv64-unknown-linux-gnu", "generic-rv64", (*_RV64GC, *features, *length), "lp64d")

    def lower(self, writer: ExpressionWriter, node: Primitive) -> str | None:
        """Cast a vector to integers without the truncating instructions, on which QEMU before 8.0 aborts."""
        if node.lanes == 1 or node.dtype not in (int32, int64, uint64):
            return None
        source = node.arguments[0]
        if not source.dtype.is_float or source.dtype.is_half:
            return None
        if isinstance(source, Primitive) and source.name in ("floor", "ceil", "round"):
            return None  # LLVM makes the two into one conversion
        up, down = (cast(primitive(name, source), node.dtype) for name in ("ceil", "floor"))
        return writer.value(select(source < 0, up, 0) | select(source < 0, 0, down))

    def relocate(self, image: bytearray, fields: Sequence[Field]) -> None:
        uppers = {place: target for kind, place, target in fields if kind == _PCREL_HI20}
        for field in fields:
            kind, place, target = field
            if kind == _PCREL_32:
                field.store_distance(image, 4)
            elif kind in (_PCREL_LO12_I, _PCREL_LO12_S):  # the target is the `auipc`
                low = uppers[target] - target & 0xFFF
                bits = low << 20 if kind == _PCREL_LO12_I else low >> 5 << 25 | (low & 31) << 7
                add_to_word(image, place, bits)
            elif kind in (_PCREL_HI20, _CALL_PLT):
                add_to_word(image, place, signed(target - place + 0x800 >> 12, 20) << 12)
                if kind == _CALL_PLT:
                    add_to_word(image, place + 4, (target - place & 0xFFF) << 20)
            elif kind in (_ADD32, _SUB32):
                add_to_word(image, place, target if kind == _ADD32 else -target)
            else:
                raise field.unsupported()
