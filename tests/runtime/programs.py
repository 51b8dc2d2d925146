"""Small programs built directly on the loop IR, which test the runtime without the graph compiler."""

import io
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tensmith.backends import backend_for
from tensmith.base.dtypes import DType, float32, int64, pointer, uint8
from tensmith.base.host import host_target
from tensmith.base.target import Target
from tensmith.compiler.observer import Observer
from tensmith.compiler.vm.program import Buffer, KernelCall, Program
from tensmith.compiler.vm.writer import write_artifact
from tensmith.ir.expr.scalar import equal, expr, in_range
from tensmith.ir.expr.size import Check, Size, product, symbol
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ir.loop.nodes import Function
from tensmith.runtime.abi import Context, Failure
from tensmith.runtime.executable import Executable

N, M = symbol("n"), symbol("m")
TABLE = np.arange(10, dtype=np.float32) * 1.5


def kernel(name: str, dtypes: Sequence[DType], body: Callable[..., None]) -> Function:
    """A kernel that runs `body(i, context, sizes, *buffers)` for each task."""
    b = Builder(name)
    context, slots = (b.array(b.parameter(label, pointer), pointer) for label in ("context", "arguments"))
    begin, end = (b.index(b.parameter(label, int64)) for label in ("begin", "end"))
    buffers = [b.array(slots[index], dtype) for index, dtype in enumerate(dtypes)]
    with b.loop(end, begin=begin) as i:
        body(i, context, slots.view(int64).shifted(len(dtypes)), *buffers)
    return b.finish()


def call(function: Function, *buffers: Buffer, **fields: object) -> KernelCall:
    """A call with one task for each element of its result."""
    count = product(buffers[-1].shape)
    defaults = {"sizes": (), "tasks": count, "scratch_bytes": 0, "flops": count, "bytes": 12 * count}
    defaults |= {"nodes": (f"{function.name}_node",), "failures": ()}
    return KernelCall(function.name, function, buffers, **(defaults | fields))


def _add(i: Size, context: Array, sizes: Array, x: Array, y: Array, out: Array) -> None:
    out[i] = x[i] + y[i]


def _copy(i: Size, context: Array, sizes: Array, x: Array, out: Array) -> None:
    out[i] = x[i]


def _gather(i: Size, context: Array, sizes: Array, table: Array, ids: Array, out: Array) -> None:
    b, position, limit = out.builder, ids[i], sizes[0]
    scratch = b.array(context[Context.SCRATCH], float32)
    with b.if_(in_range(position, limit)):
        scratch[0] = table[position]
        out[i] = scratch[0] * 0.25
    with b.else_():
        failure = b.array(context[Context.ERROR], int64)
        with b.if_(equal(failure.atomic("compare_exchange", Failure.CODE, 1, "monotonic", expected=0), 0)):
            failure[Failure.VALUE], failure[Failure.LIMIT] = position, limit


def _report_sizes(i: Size, context: Array, sizes: Array, out: Array) -> None:
    out[i] = sizes[expr(i)]


ADD = kernel("add", [float32] * 3, _add)
COPY_BYTES = kernel("copy_bytes", [uint8] * 2, _copy)
GATHER = kernel("gather", [float32, int64, float32], _gather)
REPORT_SIZES = kernel("report_sizes", [int64], _report_sizes)


def copy(source: Buffer, result: Buffer) -> KernelCall:
    return call(COPY_BYTES, source, result, tasks=product(result.shape) * result.dtype.itemsize)


def identity_program(dtype: DType, shape: tuple[Size, ...]) -> Program:
    x, y = Buffer("input", "x", dtype, shape), Buffer("output", "y", dtype, shape)
    return Program((x,), (y,), (copy(x, y),), ())


def lookup_program() -> Program:
    """`looked_up = TABLE[ids] / 4` and `total = 2 * (looked_up + x)`, for `n` other than 13."""
    ids, x = Buffer("input", "ids", int64, (N,)), Buffer("input", "x", float32, (N,))
    table = Buffer("weight", "table", float32, TABLE.shape, lambda: TABLE)
    looked_up, total = (Buffer("output", name, float32, (N,)) for name in ("looked_up", "total"))
    half = Buffer("temporary", "half", float32, (N,))
    failures = ("node '{{lookup}}': index {value} is outside a table of {limit}",)
    calls = (
        call(GATHER, table, ids, looked_up, sizes=(len(TABLE),), scratch_bytes=4, failures=failures),
        call(ADD, looked_up, x, half),
        call(ADD, half, half, total),
    )
    return Program((ids, x), (looked_up, total), calls, (Check((N - 13) * (N - 13) - 1, "n is {}", (N,)),))


def lookup_case(n: int, seed: int = 0) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """Feeds for `lookup_program`, and the results that they should give."""
    random = np.random.default_rng(seed)
    ids, x = random.integers(0, len(TABLE), n), random.standard_normal(n, np.float32)
    return {"ids": ids, "x": x}, [TABLE[ids] / 4, 2 * (TABLE[ids] / 4 + x)]


def check_lookup(model: Executable, n: int, seed: int = 0) -> None:
    feeds, expected = lookup_case(n, seed)
    np.testing.assert_array_equal(model.run(feeds), expected, strict=True)


def artifact_bytes(program: Program, target: Target | None = None) -> bytes:
    file = io.BytesIO()
    write_artifact(program, backend_for(target or host_target()), file, Observer())
    return file.getvalue()


@cache
def lookup_artifact() -> bytes:
    return artifact_bytes(lookup_program())


def load(program: Program, threads: int | None = None) -> Executable:
    return Executable(io.BytesIO(artifact_bytes(program)), threads)


def load_lookup(threads: int | None = None) -> Executable:
    return Executable(io.BytesIO(lookup_artifact()), threads)
