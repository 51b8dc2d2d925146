"""Loops that find the machine's limits: its float32 FMA rate and its read bandwidth."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.engines import Run

CHAINS = 12  # independent sums: enough to hide an FMA's latency, and few enough for 16 registers
FMA_STEPS = 4_000_000  # about 10 ms, so that waking the threads does not count
READ_BYTES = 1 << 30  # past any last-level cache


def lanes() -> int:
    """How many float32 values the host's widest vector holds."""
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    return 16 if features.get("avx512f") else 8 if features.get("avx") else 4


def _loop_text(width: int, reads: bool) -> str:
    """LLVM text of `loop(data, steps)`. Each step updates every chain, from memory if `reads`."""
    vector = f"<{width} x float>"
    start, phis, body, finish = [], [], [], []
    for i in range(CHAINS):
        start.append(f"%slot{i} = getelementptr {vector}, ptr %data, i64 {i}")
        start.append(f"%first{i} = load {vector}, ptr %slot{i}, align 4")
        phis.append(f"%sum{i} = phi {vector} [%first{i}, %entry], [%next{i}, %step]")
        if reads:
            body.append(f"%at{i} = getelementptr [{CHAINS} x {vector}], ptr %data, i64 %count, i64 {i}")
            body.append(f"%value{i} = load {vector}, ptr %at{i}, align 4")
            body.append(f"%next{i} = fadd {vector} %sum{i}, %value{i}")
        else:
            operands = f"{vector} %sum{i}, {vector} %first0, {vector} %first1"
            body.append(f"%next{i} = call {vector} @llvm.fmuladd.v{width}f32({operands})")
        finish.append(f"store {vector} %next{i}, ptr %slot{i}, align 4")
    return "\n".join(
        [
            f"declare {vector} @llvm.fmuladd.v{width}f32({vector}, {vector}, {vector})",
            f'define void @loop(ptr %data, i64 %steps) "min-legal-vector-width"="{32 * width}" {{',
            *("entry:", *start, "br label %step"),
            *("step:", "%count = phi i64 [0, %entry], [%counted, %step]", *phis, *body),
            "%counted = add i64 %count, 1",
            "%more = icmp slt i64 %counted, %steps",
            "br i1 %more, label %step, label %done",
            *("done:", *finish, "ret void", "}"),
        ]
    )


def _compile(text: str) -> Callable[[int, int], None]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=llvm.get_host_cpu_features().flatten(), opt=2
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(engine.get_function_address("loop"))
    function.engine = engine  # type: ignore[attr-defined]  # owns the code
    return function


def _on_all_threads(threads: int, reads: bool, steps: int, work: int) -> Run:
    loop = _compile(_loop_text(lanes(), reads))
    floats = CHAINS * lanes() * (steps if reads else 1)
    # Written, not just allocated: untouched pages all map to one page of zeros.
    blocks = [np.full(floats, 0, np.float32) for _ in range(threads)]
    pool = ThreadPoolExecutor(threads)

    def run() -> int:
        list(pool.map(lambda block: loop(block.ctypes.data, steps), blocks))
        return work

    return run


def load_fma(threads: int) -> Run:
    """A run does nothing but multiply and add, and returns how many operations it did."""
    return _on_all_threads(threads, False, FMA_STEPS, work=2 * CHAINS * lanes() * FMA_STEPS * threads)


def load_read(threads: int) -> Run:
    """A run streams through memory, and returns how many bytes it read."""
    step_bytes = 4 * CHAINS * lanes()
    steps = READ_BYTES // threads // step_bytes
    return _on_all_threads(threads, True, steps, work=steps * step_bytes * threads)
