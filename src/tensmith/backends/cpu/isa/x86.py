"""Which CPUs have an instruction for which dot product."""

from dataclasses import dataclass

from tensmith.base.target import Target
from tensmith.ir.expr.dots import (
    BFLOAT16_PAIRS,
    BYTE_PAIRS,
    INT16_PAIRS,
    MIXED_BYTES,
    SIGNED_BYTES,
    Dot,
)


@dataclass(frozen=True)
class Instruction:
    intrinsic: str
    element: str  # LLVM's type for the elements of its operands
    accumulates: bool = True


# For each width of x86 vector: the feature, pmaddwd and pmaddubsw.
_MULTIPLY_ADDS = {
    128: ("ssse3", "x86.sse2.pmadd.wd", "x86.ssse3.pmadd.ub.sw.128"),
    256: ("avx2", "x86.avx2.pmadd.wd", "x86.avx2.pmadd.ub.sw"),
    512: ("avx512bw", "x86.avx512.pmaddw.d.512", "x86.avx512.pmaddubs.w.512"),
}


def dot_instruction(dot: Dot, target: Target) -> Instruction | None:
    """For one whole vector of `target`."""
    bits, features = 8 * target.vector_bytes, target.features
    if target.architecture == "aarch64" and bits == 128:
        has_sdot = dot is SIGNED_BYTES and "dotprod" in features
        return Instruction("aarch64.neon.sdot.v4i32.v16i8", "i8") if has_sdot else None
    if target.architecture == "hexagon" and bits == 1024:
        name = {MIXED_BYTES: "vrmpybusv", SIGNED_BYTES: "vrmpybv"}.get(dot)
        return Instruction(f"hexagon.V6.{name}.acc.128B", "i32") if name else None
    if target.architecture != "x86-64":
        return None
    has_vnni = "avx512vnni" in features or ("avxvnni" in features and bits < 512)
    if dot is MIXED_BYTES and has_vnni:
        return Instruction(f"x86.avx512.vpdpbusd.{bits}", "i8")
    if dot is BFLOAT16_PAIRS and "avx512bf16" in features:
        return Instruction(f"x86.avx512bf16.dpbf16ps.{bits}", "bfloat")
    if dot is INT16_PAIRS and has_vnni:
        return Instruction(f"x86.avx512.vpdpwssd.{bits}", "i16")
    level, pairs, byte_pairs = _MULTIPLY_ADDS.get(bits, ("", "", ""))
    if dot is INT16_PAIRS and (bits == 128 or level in features):
        return Instruction(pairs, "i16", accumulates=False)
    if dot is BYTE_PAIRS and level in features:
        return Instruction(byte_pairs, "i8", accumulates=False)
    return None


def rounds_to_bfloat16(target: Target) -> bool:
    """Whether the user lets products round their operands, and the CPU gains by it."""
    return target.bf16_products and dot_instruction(BFLOAT16_PAIRS, target) is not None
