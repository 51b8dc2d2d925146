"""Descriptions of the CPUs that code is generated for."""

from dataclasses import dataclass, replace

from tensmith.base.dtypes import DType

KIB = 1024


@dataclass(frozen=True)
class Target:
    """What the compiler knows of a CPU. Every tile and block size is derived from these fields."""

    name: str
    architecture: str  # "x86-64", "aarch64", "riscv64" or "hexagon"
    features: tuple[str, ...]  # instructions beyond the architecture's base, by their LLVM names
    vector_bytes: int
    vector_registers: int
    l1_bytes: int = 32 * KIB
    l2_bytes: int = 512 * KIB
    tune: str = "generic"  # LLVM's scheduling model, which never adds instructions
    bf16_products: bool = False  # products may round their operands; `precision="bf16"` sets it

    @property
    def has_fma(self) -> bool:
        return self.architecture != "x86-64" or "fma" in self.features

    @property
    def pointer_bytes(self) -> int:
        return 4 if self.architecture == "hexagon" else 8

    def has_vectors_of(self, dtype: DType) -> bool:
        """HVX before v68 has only integers, of at most 32 bits."""
        return self.architecture != "hexagon" or (dtype.is_integer and dtype.itemsize <= 4)

    def lanes(self, dtype: DType) -> int:
        """How many elements one vector register holds. Narrow types are usually computed beside floats."""
        if self.architecture == "hexagon":
            return self.vector_bytes // dtype.itemsize if self.has_vectors_of(dtype) else 1
        return self.vector_bytes // max(dtype.itemsize, 4)


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# Within an architecture, each level needs all that the one before it needs.
LEVELS = {
    target.name: target
    for target in (
        Target("x86-64", "x86-64", (), 16, 16, l2_bytes=256 * KIB),
        Target("x86-64-v2", "x86-64", _V2, 16, 16, l2_bytes=256 * KIB),
        Target("x86-64-v3", "x86-64", _V3, 32, 16),
        Target("x86-64-v4", "x86-64", _V4, 64, 32, l2_bytes=1024 * KIB),
        Target("aarch64", "aarch64", (), 16, 32),
        Target("riscv64", "riscv64", ("v",), 16, 31),  # v0 holds the mask
        Target("hexagon", "hexagon", ("hvxv66", "hvx-length128b"), 128, 32, l1_bytes=16 * KIB),
    )
}


# Dot products, which the levels leave out. Each is used only beside the feature that it maps to.
EXTENSIONS = {"avxvnni": "avx2", "avx512vnni": "avx512vl", "avx512bf16": "avx512vl", "dotprod": None}


def _cpu(level: str, cpu: str, l1_kib: int, l2_kib: int, *extensions: str) -> Target:
    base = LEVELS[level]
    name = f"{base.architecture}:{cpu}"
    return replace(
        base,
        name=name,
        features=base.features + extensions,
        tune=cpu,
        l1_bytes=l1_kib * KIB,
        l2_bytes=l2_kib * KIB,
    )


NAMED_CPUS = {
    target.name: target
    for target in (
        _cpu("x86-64-v3", "haswell", 32, 256),
        _cpu("x86-64-v3", "skylake", 32, 256),
        _cpu("x86-64-v3", "alderlake", 48, 1280, "avxvnni"),
        _cpu("x86-64-v4", "skylake-avx512", 32, 1024),
        _cpu("x86-64-v4", "icelake-server", 48, 1280, "avx512vnni"),
        _cpu("x86-64-v4", "sapphirerapids", 48, 2048, "avx512vnni", "avx512bf16"),
        _cpu("x86-64-v3", "znver2", 32, 512),
        _cpu("x86-64-v3", "znver3", 32, 512),
        _cpu("x86-64-v4", "znver4", 32, 1024, "avx512vnni", "avx512bf16"),
        _cpu("x86-64-v4", "znver5", 48, 1024, "avx512vnni", "avx512bf16"),
        _cpu("aarch64", "cortex-a53", 32, 256),
        _cpu("aarch64", "cortex-a72", 32, 512),
        _cpu("aarch64", "cortex-a76", 64, 512, "dotprod"),
        _cpu("aarch64", "neoverse-n1", 64, 1024, "dotprod"),
        _cpu("aarch64", "neoverse-v1", 64, 1024, "dotprod"),
        _cpu("aarch64", "neoverse-v2", 64, 1024, "dotprod"),
        replace(_cpu("riscv64", "spacemit-x60", 32, 512), vector_bytes=32),
    )
}
