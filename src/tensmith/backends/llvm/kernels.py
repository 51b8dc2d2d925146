"""Compiles each distinct kernel of an artifact once, and shows an observer its stages."""

from collections.abc import Sequence
from dataclasses import replace

from tensmith.backends.llvm.target import TargetLowering
from tensmith.backends.llvm.text import llvm_text
from tensmith.backends.llvm.workers import compile_functions
from tensmith.compiler.observer import Observer
from tensmith.ir.loop.nodes import Function
from tensmith.ir.loop.printer import function_text


def compile_kernels(
    regions: Sequence[Sequence[Function]], lowering: TargetLowering, observer: Observer
) -> tuple[dict[Function, Function], dict[Function, bytes]]:
    """For each kernel that the regions call, the first with the same code. Then the objects of those."""
    originals = _originals(regions, lowering)
    kernels = list(dict.fromkeys(originals.values()))
    _show(kernels, lowering, observer)
    observer.progress("Compiling kernels", 0, len(kernels))
    objects = compile_functions(
        kernels, lowering, lambda done: observer.progress("Compiling kernels", done, len(kernels))
    )
    return originals, dict(zip(kernels, objects))


def _originals(regions: Sequence[Sequence[Function]], lowering: TargetLowering) -> dict[Function, Function]:
    """Regions often differ only in their symbols' names."""
    kernels = dict.fromkeys(kernel for region in regions for kernel in region)
    if len(regions) == 1:  # not worth writing each kernel's text twice
        return {kernel: kernel for kernel in kernels}
    by_code: dict[object, Function] = {}
    return {
        each: by_code.setdefault((llvm_text(replace(each, name="kernel"), lowering), each.geometry), each)
        for each in kernels
    }


def _show(kernels: Sequence[Function], lowering: TargetLowering, observer: Observer) -> None:
    for kernel in kernels:
        if observer.wants("loops"):
            observer.show("loops", kernel.name, function_text(kernel))
        if observer.wants("llvm"):
            observer.show("llvm", kernel.name, llvm_text(kernel, lowering))
        if observer.wants("assembly"):
            from tensmith.backends.llvm.optimiser import assembly  # otherwise only workers may need LLVM

            observer.show("assembly", kernel.name, assembly(llvm_text(kernel, lowering), lowering.machine()))
