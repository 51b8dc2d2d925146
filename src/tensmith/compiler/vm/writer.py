"""Turns compiled code into an artifact."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tensmith.backends.cpu.link.image import link
from tensmith.backends.cpu.vm.loop import VM_NAME
from tensmith.backends.cpu.vm.objects import pool_objects, vm_objects
from tensmith.backends.cpu.vm.pool import POOL_NAMES
from tensmith.backends.cpu.vm.tracing import TIMER_NAME
from tensmith.backends.llvm.text import llvm_text
from tensmith.backends.llvm.workers import compile_functions
from tensmith.base.target import Target
from tensmith.compiler.observer import Observer
from tensmith.compiler.vm.lowering import lower
from tensmith.compiler.vm.program import Buffer, Contents, Program
from tensmith.ir.expr.size import forget_results
from tensmith.ir.graph.node import forget_formulas
from tensmith.ir.loop.nodes import Function
from tensmith.runtime.artifact import ArtifactWriter

_PIECE_BYTES = 4 << 20  # of a weight, made contiguous at a time


def write_artifact(code: Program | Contents, target: Target, file: BinaryIO, observer: Observer) -> None:
    """A lone program becomes the function "main"."""
    contents = code if isinstance(code, Contents) else Contents({"main": code})
    originals = _originals(contents, target)
    kernels = list(dict.fromkeys(originals.values()))
    _show(kernels, target, observer)
    observer.progress("Compiling kernels", 0, len(kernels))
    objects = compile_functions(
        kernels, target, lambda done: observer.progress("Compiling kernels", done, len(kernels))
    )
    objects += vm_objects(target.architecture, contents.procedures is not None)
    image, pool = link(objects), link(pool_objects(target.architecture))

    writer = ArtifactWriter(file)
    with writer.section("weights"):
        weights = _write_weights(contents, writer, observer)
    offsets = {kernel: image.symbols[original.name] for kernel, original in originals.items()}
    assembly, manifest = lower(contents, offsets, weights)
    sections = {
        "program": array("q", assembly.words).tobytes(),
        "registers": array("q", assembly.registers).tobytes(),
        "image": image.code,
        "pool": pool.code,
    }
    for name, data in sections.items():
        with writer.section(name):
            writer.write(data)
    with writer.section("objects"):
        extents = [
            (writer.append([data]), len(data)) for data in (*objects, *pool_objects(target.architecture))
        ]
    calls = (call for program in contents.programs for call in program.calls)
    if scratchpad_bytes := max((call.scratchpad_bytes for call in calls), default=0):
        manifest = {**manifest, "scratchpad_bytes": scratchpad_bytes}
    forget_results()
    forget_formulas()
    writer.finish(
        {
            "target": asdict(target),
            "vm_entry": image.symbols[VM_NAME],
            "timer_entry": image.symbols[TIMER_NAME],
            "pool_entries": {role: pool.symbols[name] for role, name in POOL_NAMES.items()},
            "objects": extents,
            **manifest,
        }
    )


def _originals(contents: Contents, target: Target) -> dict[Function, Function]:
    """For each kernel, the first with the same code. Regions often differ only in their symbols' names."""
    programs = contents.programs
    kernels = dict.fromkeys(call.kernel for program in programs for call in program.calls)
    if len(programs) == 1:  # not worth writing each kernel's text twice
        return {kernel: kernel for kernel in kernels}
    by_text: dict[str, Function] = {}
    return {
        each: by_text.setdefault(llvm_text(replace(each, name="kernel"), target), each) for each in kernels
    }


def _show(kernels: Sequence[Function], target: Target, observer: Observer) -> None:
    for kernel in kernels:
        if observer.wants("loops"):
            observer.show("loops", kernel.name, str(kernel))
        if observer.wants("llvm"):
            observer.show("llvm", kernel.name, llvm_text(kernel, target))
        if observer.wants("assembly"):
            from tensmith.backends.llvm.optimiser import assembly  # otherwise only workers may need LLVM

            observer.show("assembly", kernel.name, assembly(llvm_text(kernel, target), target))


def _write_weights(contents: Contents, writer: ArtifactWriter, observer: Observer) -> dict[Buffer, int]:
    """Write them in the order of use, and give their offsets."""
    used = list(contents.procedures.constants.values()) if contents.procedures else []
    for program in contents.programs:
        used += (*program.inputs, *(buffer for call in program.calls for buffer in call.buffers))
    sources = {buffer: buffer.data for buffer in used if buffer.data is not None}
    offsets: dict[Buffer, int] = {}
    for buffer, source in sources.items():
        data = np.asarray(source())
        assert data.shape == buffer.shape, f"weight '{buffer.name}' is {data.shape}, not {buffer.shape}"
        offsets[buffer] = writer.append(_pieces(data, buffer.dtype.numpy))
        del data  # before the next is computed
        observer.progress("Packing weights", len(offsets), len(sources))
    return offsets


def _pieces(data: NDArray[Any], dtype: np.dtype[Any]) -> Iterator[memoryview]:
    """The bytes of `data` in row-major order, without a copy of the whole."""
    if data.nbytes <= _PIECE_BYTES:
        yield np.ascontiguousarray(data, dtype).reshape(-1).view(np.uint8).data
    elif rows := _PIECE_BYTES * len(data) // data.nbytes:
        for start in range(0, len(data), rows):
            yield from _pieces(data[start : start + rows], dtype)
    else:
        for row in data:
            yield from _pieces(row, dtype)
