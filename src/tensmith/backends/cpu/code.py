"""Compiles an artifact's kernels, and links them with the VM loop and the thread pool."""

from collections.abc import Sequence
from dataclasses import replace

from tensmith.backends.cpu.isa.base import InstructionSet
from tensmith.backends.cpu.vm.loop import VM_NAME
from tensmith.backends.cpu.vm.objects import pool_image, pool_objects, vm_objects
from tensmith.backends.cpu.vm.tracing import TIMER_NAME
from tensmith.backends.llvm.text import llvm_text
from tensmith.backends.llvm.workers import compile_functions
from tensmith.compiler.backend import Code
from tensmith.compiler.observer import Observer
from tensmith.compiler.vm.program import Contents
from tensmith.ir.loop.nodes import Function
from tensmith.ir.loop.printer import function_text
from tensmith.runtime.manifest import Manifest


def artifact_code(contents: Contents, isa: InstructionSet, observer: Observer) -> Code:
    originals, architecture = _originals(contents, isa), isa.target.architecture
    kernels = list(dict.fromkeys(originals.values()))
    _show(kernels, isa, observer)
    observer.progress("Compiling kernels", 0, len(kernels))
    objects = compile_functions(
        kernels, isa, lambda done: observer.progress("Compiling kernels", done, len(kernels))
    )
    objects += vm_objects(architecture, contents.procedures is not None)
    image, (pool, pool_entries) = isa.link(objects), pool_image(architecture)
    return Code(
        sections={"image": image.code, "pool": pool},
        objects=(*objects, *pool_objects(architecture)),
        kernels={kernel: image.symbols[original.name] for kernel, original in originals.items()},
        manifest=Manifest(isa.target, image.symbols[VM_NAME], image.symbols[TIMER_NAME], pool_entries),
    )


def _originals(contents: Contents, isa: InstructionSet) -> dict[Function, Function]:
    """For each kernel, the first with the same code. Regions often differ only in their symbols' names."""
    programs = contents.programs
    kernels = dict.fromkeys(call.kernel for program in programs for call in program.calls)
    if len(programs) == 1:  # not worth writing each kernel's text twice
        return {kernel: kernel for kernel in kernels}
    by_text: dict[str, Function] = {}
    return {each: by_text.setdefault(llvm_text(replace(each, name="kernel"), isa), each) for each in kernels}


def _show(kernels: Sequence[Function], isa: InstructionSet, observer: Observer) -> None:
    for kernel in kernels:
        if observer.wants("loops"):
            observer.show("loops", kernel.name, function_text(kernel))
        if observer.wants("llvm"):
            observer.show("llvm", kernel.name, llvm_text(kernel, isa))
        if observer.wants("assembly"):
            from tensmith.backends.llvm.optimiser import assembly  # otherwise only workers may need LLVM

            observer.show("assembly", kernel.name, assembly(llvm_text(kernel, isa), isa.machine()))
