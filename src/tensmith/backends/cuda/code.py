"""Compiles an artifact's kernels to PTX, and the VM loop that launches them to the host's code."""

from functools import cache

from tensmith.backends.cpu.isa import baseline
from tensmith.backends.cpu.vm.loop import VM_NAME, vm_function
from tensmith.backends.cuda.ptx import Ptx
from tensmith.backends.cuda.vm.heap import DeviceHeap
from tensmith.backends.cuda.vm.launching import launch_kernel
from tensmith.backends.llvm.kernels import KernelCompiler
from tensmith.backends.llvm.queue import CompileQueue, compile_functions
from tensmith.compiler.backend import Code, CodeBuilder, Image
from tensmith.compiler.observer import Observer
from tensmith.compiler.vm.program import Contents
from tensmith.ir.loop.nodes import Function
from tensmith.runtime.manifest import GpuKernel, Manifest, PoolEntries


class CudaCode(CodeBuilder):
    def __init__(self, ptx: Ptx) -> None:
        self._ptx, self._queue = ptx, CompileQueue()
        self._kernels = KernelCompiler(ptx, self._queue)

    def add(self, kernel: Function) -> None:
        self._kernels.add(kernel)

    def finish(self, contents: Contents, observer: Observer) -> Code:
        return _artifact_code(contents, self._ptx, self._kernels, observer)

    def close(self) -> None:
        self._queue.close()


def _artifact_code(contents: Contents, ptx: Ptx, kernels: KernelCompiler, observer: Observer) -> Code:
    """Each kernel is a module of its own, so the driver's cache serves it to any model that has it."""
    originals, modules = kernels.finish(contents.kernels, observer)
    text, entries = bytearray(), []
    for kernel, module in modules.items():
        block = kernel.geometry
        assert block is not None
        entries.append(GpuKernel(kernel.name, len(text), block.threads, block.shared_bytes))
        text += module + b"\0"
    numbers = {kernel: number for number, kernel in enumerate(modules)}
    image = _vm_image(ptx.target.features[1], contents.procedures is not None)
    return Code(
        sections={"image": image.code, "ptx": bytes(text)},
        objects=(),
        kernels={kernel: numbers[original] for kernel, original in originals.items()},
        manifest=Manifest(ptx.target, image.symbols[VM_NAME], 0, PoolEntries(0, 0, 0), gpu_kernels=entries),
    )


@cache
def _vm_image(architecture: str, procedures: bool) -> Image:
    host = baseline(architecture)
    return host.link(compile_functions([vm_function(procedures, launch_kernel, DeviceHeap)], host))
