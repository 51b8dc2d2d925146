"""Runs a graph's kernels one by one, with a guard page behind every buffer and NaN in unwritten memory."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tensmith.backends import backend_for
from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.base.errors import InputError
from tensmith.compiler.lower import Shared, lower
from tensmith.compiler.observer import Observer
from tensmith.compiler.pipeline import optimise
from tensmith.compiler.vm.program import THREADS
from tensmith.ir.expr.size import atom_of, substitute, symbol
from tensmith.ir.graph.graph import trace
from tensmith.ir.graph.node import placeholder
from tensmith.runtime.abi import Context, Failure
from tests.native import HOST_TARGETS, guarded, loaded

# LLVM splits wide vectors and spills spare registers, so any host can check other CPUs' tile shapes. The tiny
# cache makes small problems span several MC, NC and KC blocks.
SHAPED_TARGETS = [
    replace(HOST_TARGETS[-1], name="avx512-shaped", vector_bytes=64, vector_registers=32, l2_bytes=16384),
    replace(HOST_TARGETS[-1], name="neon-shaped", vector_bytes=16, vector_registers=32, l2_bytes=4096),
]
TARGETS = [*HOST_TARGETS, *SHAPED_TARGETS]
on_targets = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


def tensor(name, *shape, dtype="float32"):
    """An input whose sizes are integers or names."""
    sizes = tuple(symbol(size) if isinstance(size, str) else size for size in shape)
    return placeholder(name, TENSOR_DTYPES[dtype], sizes)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_close(actual, expected, tolerance=1e-5):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def lowered(graph, target):
    backend = backend_for(target)
    graph = optimise(graph, backend, Observer())
    return lower(graph, Shared(backend, nodes=graph.nodes), Observer())


def program_of(inputs, *outputs, target=HOST_TARGETS[-1]):
    return lowered(trace(inputs, {f"y{number}": node for number, node in enumerate(outputs)}), target)


def call_names(inputs, *outputs):
    return [call.name for call in program_of(inputs, *outputs).calls]


def run_program(program, cases, target, threads=(1,)):
    """The outputs for each list of input arrays in `cases`, with tasks cut for each count of `threads`."""
    runs = [_Run(program, arrays, count) for arrays in cases for count in threads]
    for kernel, calls in itertools.groupby(program.calls, lambda call: call.kernel):
        with loaded(kernel, target) as function:
            for call, run in itertools.product(calls, runs):
                run.call(function, call)
    return [[run.memory(buffer).copy() for buffer in program.outputs] for run in runs]


def check(inputs, output, oracle, cases, target, tolerance=1e-5):
    """Assert that `output` equals `oracle(*arrays)` in every case, and give the kernels' names."""
    program = program_of(inputs, output, target=target)
    for arrays, (actual,) in zip(cases, run_program(program, cases, target), strict=True):
        assert_close(actual, oracle(*arrays), tolerance)
    return [call.name for call in program.calls]


def _garbage(count):
    return guarded(np.full(count, 0xFF, np.uint8))  # NaN in every float type


class _Run:
    def __init__(self, program, arrays, threads):
        pairs = list(zip(program.inputs, arrays, strict=True))
        extents = (pair for buffer, array in pairs for pair in zip(buffer.shape, array.shape, strict=True))
        self.symbols = {atom_of(size): value for size, value in extents if not isinstance(size, int)}
        self.symbols[atom_of(THREADS)] = threads
        self.arrays = {buffer: guarded(array) for buffer, array in pairs}
        for condition in program.checks:
            if self.value(condition.margin) < 0:
                raise InputError(condition.message.format(*map(self.value, condition.values)))

    def value(self, size):
        return substitute(size, self.symbols)

    def memory(self, buffer):
        if buffer not in self.arrays:
            shape, dtype = tuple(map(self.value, buffer.shape)), buffer.dtype.numpy
            empty = _garbage(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)
            self.arrays[buffer] = guarded(np.asarray(buffer.data())) if buffer.data else empty
        return self.arrays[buffer]

    def call(self, function, call):
        addresses = [self.memory(buffer).ctypes.data for buffer in call.buffers]
        arguments = np.array([*addresses, *map(self.value, call.sizes)], np.int64)
        failure, context = np.zeros(len(Failure), np.int64), np.zeros(len(Context), np.int64)
        tasks = self.value(call.tasks)
        # Out of order, and with fresh scratch, as when threads steal.
        for begin, end in ((tasks // 3, tasks), (0, tasks // 3)):
            if begin < end:
                scratch = _garbage(self.value(call.scratch_bytes))
                context[Context.SCRATCH], context[Context.ERROR] = scratch.ctypes.data, failure.ctypes.data
                function(context, arguments, begin, end)
        if failure[Failure.CODE]:
            message = call.failures[failure[Failure.CODE] - 1]
            raise InputError(message.format(value=failure[Failure.VALUE], limit=failure[Failure.LIMIT]))
