"""Compiles an artifact's kernels, and links them with the VM loop and the thread pool."""

from tensmith.backends.cpu.isa.base import InstructionSet
from tensmith.backends.cpu.vm.loop import VM_NAME
from tensmith.backends.cpu.vm.objects import objects_of, pool_image, pool_jobs, vm_jobs
from tensmith.backends.cpu.vm.tracing import TIMER_NAME
from tensmith.backends.llvm.kernels import KernelCompiler
from tensmith.backends.llvm.queue import CompileQueue
from tensmith.compiler.backend import Code, CodeBuilder
from tensmith.compiler.observer import Observer
from tensmith.compiler.vm.program import Contents
from tensmith.ir.loop.nodes import Function
from tensmith.runtime.manifest import Manifest


class CpuCode(CodeBuilder):
    def __init__(self, isa: InstructionSet) -> None:
        self._isa, self._queue = isa, CompileQueue()
        self._kernels = KernelCompiler(isa, self._queue)

    def prepare(self, procedures: bool) -> None:
        architecture = self._isa.target.architecture
        for job in (*vm_jobs(architecture, procedures), *pool_jobs(architecture)):
            self._queue.add(job)
        self._queue.expect_more()

    def add(self, kernel: Function) -> None:
        self._kernels.add(kernel)

    def finish(self, contents: Contents, observer: Observer) -> Code:
        isa, architecture = self._isa, self._isa.target.architecture
        originals, compiled = self._kernels.finish(contents.kernels, observer)
        vm = objects_of(vm_jobs(architecture, contents.procedures is not None), self._queue)
        objects, pool_objects = [*compiled.values(), *vm], objects_of(pool_jobs(architecture), self._queue)
        image, (pool, pool_entries) = isa.link(objects), pool_image(architecture)
        return Code(
            sections={"image": image.code, "pool": pool},
            objects=(*objects, *pool_objects),
            kernels={kernel: image.symbols[original.name] for kernel, original in originals.items()},
            manifest=Manifest(
                isa.needed_by(originals),
                image.symbols[VM_NAME],
                image.symbols[TIMER_NAME],
                pool_entries,
            ),
        )

    def close(self) -> None:
        self._queue.close()
