"""Two tiny programs that do nothing but multiply and add, or nothing but read. This imports the compiler."""

import io
from collections.abc import Callable
from functools import cache, reduce
from operator import add

from tensmith.backends import backend_for
from tensmith.backends.cpu.isa import isa_of
from tensmith.base.dtypes import float32, int64, pointer
from tensmith.base.target import Target
from tensmith.compiler.observer import Observer
from tensmith.compiler.vm.program import Buffer, KernelCall, Program
from tensmith.compiler.vm.writer import write_artifact
from tensmith.ir.expr.scalar import fma
from tensmith.ir.expr.size import symbol
from tensmith.ir.loop.builder import Array, Builder

FMA_STEPS = 20_000  # of one task: about 50 microseconds
READ_TASK_FLOATS = 64 * 1024
_READ_SUMS = 8


def fma_floats(target: Target) -> int:
    """How many independent sums hide an FMA's latency and leave registers to spare, as a count of floats."""
    return target.vector_registers * 3 // 4 * _lanes(target)


@cache
def fma_probe(target: Target) -> bytes:
    """Maps `x[tasks, fma_floats]` to `y[tasks, lanes]`, with `FMA_STEPS` multiply-adds on every element."""
    lanes, floats = _lanes(target), fma_floats(target)

    def task(b: Builder, x: Array, y: Array) -> None:
        scale, shift = x.load(0, lanes), x.load(lanes, lanes)
        sums = [b.cell(x.load(start, lanes)) for start in range(0, floats, lanes)]
        with b.loop(FMA_STEPS):
            for each in sums:
                each.value = fma(each.value, scale, shift)
        y.store(0, reduce(add, (each.value for each in sums)))

    return _artifact("fma_probe", target, floats, 2 * floats * FMA_STEPS, task)


@cache
def read_probe(target: Target) -> bytes:
    """Sums the vectors in each row of `x[tasks, READ_TASK_FLOATS]`, giving `y[tasks, lanes]`."""
    lanes = _lanes(target)
    stream = READ_TASK_FLOATS // _READ_SUMS

    def task(b: Builder, x: Array, y: Array) -> None:
        sums = [b.cell(x.load(which * stream, lanes)) for which in range(_READ_SUMS)]
        with b.loop(stream // lanes, begin=1) as step:
            for which, each in enumerate(sums):  # several streams keep more reads in flight than one
                each.value += x.load(which * stream + step * lanes, lanes)
        y.store(0, reduce(add, (each.value for each in sums)))

    return _artifact("read_probe", target, READ_TASK_FLOATS, READ_TASK_FLOATS, task)


def _lanes(target: Target) -> int:
    return isa_of(target).lanes(float32)


def _artifact(
    name: str, target: Target, row: int, flops: int, task: Callable[[Builder, Array, Array], None]
) -> bytes:
    b, lanes, tasks = Builder(name), _lanes(target), symbol("tasks")
    b.parameter("context", pointer)
    arguments = b.array(b.parameter("arguments", pointer), pointer)
    begin, end = (b.index(b.parameter(each, int64), each) for each in ("begin", "end"))
    source, result = b.array(arguments[0], float32), b.array(arguments[1], float32)
    with b.loop(end, "task", begin=begin) as index:
        task(b, source.shifted(index * row), result.shifted(index * lanes))
    x, y = Buffer("input", "x", float32, (tasks, row)), Buffer("output", "y", float32, (tasks, lanes))
    call = KernelCall(
        name=name,
        kernel=b.finish(),
        buffers=(x, y),
        sizes=(),
        tasks=tasks,
        scratch_bytes=0,
        flops=tasks * flops,
        bytes=tasks * row * float32.itemsize,
        nodes=(name,),
        failures=(),
    )
    file = io.BytesIO()
    write_artifact(Program((x,), (y,), (call,), ()), backend_for(target), file, Observer())
    return file.getvalue()
