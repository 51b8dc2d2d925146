"""Compiles an artifact's kernels, and links them with the VM loop and the thread pool."""

from tensmith.backends.cpu.isa.base import InstructionSet
from tensmith.backends.cpu.vm.loop import VM_NAME
from tensmith.backends.cpu.vm.objects import pool_image, pool_objects, vm_objects
from tensmith.backends.cpu.vm.tracing import TIMER_NAME
from tensmith.backends.llvm.kernels import compile_kernels
from tensmith.compiler.backend import Code
from tensmith.compiler.observer import Observer
from tensmith.compiler.vm.program import Contents
from tensmith.runtime.manifest import Manifest


def artifact_code(contents: Contents, isa: InstructionSet, observer: Observer) -> Code:
    (originals, compiled), architecture = (
        compile_kernels(contents.kernels, isa, observer),
        isa.target.architecture,
    )
    objects = [*compiled.values(), *vm_objects(architecture, contents.procedures is not None)]
    image, (pool, pool_entries) = isa.link(objects), pool_image(architecture)
    return Code(
        sections={"image": image.code, "pool": pool},
        objects=(*objects, *pool_objects(architecture)),
        kernels={kernel: image.symbols[original.name] for kernel, original in originals.items()},
        manifest=Manifest(isa.target, image.symbols[VM_NAME], image.symbols[TIMER_NAME], pool_entries),
    )
