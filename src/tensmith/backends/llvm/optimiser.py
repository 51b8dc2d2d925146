"""The only module that calls LLVM: optimises a module's text and turns it into machine code."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from tensmith.base.target import Target

# Features are always listed one by one, so the artifact knows exactly which instructions it may hold.
_TRIPLES_AND_BASE_CPUS = {
    "x86-64": ("x86_64-unknown-linux-gnu", "x86-64"),
    "aarch64": ("aarch64-unknown-linux-gnu", "generic"),
    "riscv64": ("riscv64-unknown-linux-gnu", "generic-rv64"),
    "hexagon": ("hexagon-unknown-linux-musl", "hexagonv66"),
}
_RV64GC = ("m", "a", "f", "d", "c")

# A fork waits for this. Otherwise the child could find llvmlite's own lock held by a thread that it lacks.
_IN_LLVM = threading.Lock()
os.register_at_fork(
    before=_IN_LLVM.acquire, after_in_parent=_IN_LLVM.release, after_in_child=_IN_LLVM.release
)


def object_code(text: str, target: Target) -> bytes:
    """A relocatable ELF object."""
    with (
        _IN_LLVM,
        _machine(target) as machine,
        _context() as context,
        _optimised(text, machine, context) as module,
    ):
        return bytes(machine.emit_object(module))


def assembly(text: str, target: Target) -> str:
    with (
        _IN_LLVM,
        _machine(target) as machine,
        _context() as context,
        _optimised(text, machine, context) as module,
    ):
        return str(machine.emit_assembly(module))


@contextmanager
def _context() -> Iterator[llvm.ContextRef]:
    context = llvm.create_context()
    try:
        yield context
    except BaseException:
        # After Ctrl-C the traceback may hold a module, and freeing that after its context would crash.
        context.detach()
        raise
    context.close()


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, cpu = _TRIPLES_AND_BASE_CPUS[target.architecture]
    features, abi = target.features, ""
    if target.architecture == "riscv64":
        # The least length of a vector: the code is right on any CPU whose vectors are no shorter.
        length = (f"zvl{8 * target.vector_bytes}b",) if "v" in features else ()
        features, abi = (*_RV64GC, *features, *length), "lp64d"
    if target.architecture == "hexagon":
        # A packet that loads a stack slot and then stores to it gave the load the new value, under QEMU.
        llvm.set_option("tensmith", "-slot1-store-slot0-load=false")
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu,
        features=",".join(f"+{feature}" for feature in features),
        opt=2,
        reloc="pic",
        codemodel="small",
        abiname=abi,
    )


def _optimised(text: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    module = llvm.parse_assembly(header + text, context)
    module.verify()
    # Vectors and unrolling are explicit in the loop IR, so LLVM's own would only cost time.
    with llvm.create_pipeline_tuning_options(speed_level=2) as options:
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with llvm.create_pass_builder(machine, options) as passes, passes.getModulePassManager() as manager:
            manager.run(module, passes)
            # llvmlite's `close` finds a base class's empty `_dispose` first, and so leaks the passes.
            llvm.newpassmanagers.NewPassManager._dispose(manager)
            manager.detach()
    return module
