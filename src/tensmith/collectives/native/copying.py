"""`void copy(ptr state, ptr target, ptr source, i64 bytes)`.

For sizes like a chunk's, glibc's `memcpy` uses `rep movsb`. On AMD's Zen 3 that is several times slower when
the target lies a few bytes past the source within a page, as a NumPy array does against a staged chunk.
"""

from tensmith.base.dtypes import int64, pointer, uint8
from tensmith.base.target import Target
from tensmith.collectives.layout import Routine
from tensmith.collectives.native.view import View, record
from tensmith.ir.expr.scalar import advance, bitcast
from tensmith.ir.loop.builder import Builder
from tensmith.ir.loop.nodes import Function

_SMALL_BYTES = 2048
_VECTORS = 4


def copy_function(cpu: Target) -> Function:
    b = Builder("copy")
    view, target, source = (
        View(record(b, "state")),
        b.parameter("target", pointer),
        b.parameter("source", pointer),
    )
    size, lanes = b.parameter("bytes", int64), cpu.vector_bytes
    with b.if_(size <= _SMALL_BYTES):
        view.call(Routine.memcpy, target, source, size)
        b.return_()
    head, stride = b.let(-bitcast(target, int64) & lanes - 1, "head"), lanes * _VECTORS
    view.call(Routine.memcpy, target, source, head)
    aligned, data = (b.array(advance(start, head), uint8) for start in (target, source))
    steps = b.index((size - head) / stride)
    with b.loop(steps) as step:
        vectors = [data.load(step * stride + v * lanes, lanes) for v in range(_VECTORS)]
        for v, vector in enumerate(vectors):
            aligned[step * stride + v * lanes] = vector
    done = steps * stride
    view.call(Routine.memcpy, aligned.address(done), data.address(done), size - head - done)
    return b.finish()
