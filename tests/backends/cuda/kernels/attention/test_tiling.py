"""The first choices have the properties that make a GPU fast."""

import pytest

from tensmith.ir.expr.size import atom_of, substitute, symbol
from tensmith.ops.attention import attend
from tests.backends.cpu.kernels.attention.test_attention import causal, symbolic
from tests.backends.cuda.kernels.attention.test_flash import each_precision, fixed
from tests.backends.cuda.kernels.compiled import Compiled, gpu_target
from tests.backends.cuda.kernels.gemm.test_tiles import assert_reads_well, spilled_bytes
from tests.compiler.harness import program_of, tensor

KINDS = pytest.mark.parametrize(
    ("dtype", "fast"),
    [("float32", False), ("float32", True), ("float16", False)],
    ids=["exact", "fast", "half"],
)


@KINDS
@pytest.mark.parametrize(("width", "tile"), [(32, "usual"), (64, "64x32"), (80, "usual"), (128, "32x64")])
def test_the_main_loop_has_no_bank_conflicts_and_uses_what_it_fetches(width, tile, dtype, fast):
    inputs, arrays = fixed(1, 1, 1, 37, 197, width, dtype=dtype)
    compiled = Compiled(inputs, attend(*inputs).result, fast=fast, tile=tile, blocks_per_multiprocessor=0)
    assert_reads_well(*compiled.launches(*arrays))


@KINDS
@pytest.mark.parametrize(("width", "gpu"), [(64, "sm_80"), (128, "sm_90")])
def test_nothing_spills(width, gpu, dtype, fast, tmp_path):
    inputs = [tensor(x.name, *x.shape, dtype=dtype) for x in symbolic(8, 2, width)]
    compiled = Compiled(inputs, attend(*inputs, allowed=causal(*inputs[:2])).result, fast=fast, gpu=gpu)
    assert spilled_bytes(compiled.ptx[-1], gpu, tmp_path) == [0, 0, 0]


@each_precision
@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
def test_fifty_megaflops_make_a_hundred_blocks(gpu, fast):
    sizes = [(128, 128), (197, 197), (512, 512), (700, 700), (1024, 1024), (1, 17_000), (30, 550), (2000, 9)]
    inputs, target = symbolic(12, 12, 64), gpu_target(fast=fast, gpu=gpu)
    (call,) = program_of(inputs, attend(*inputs).result, target=target).calls
    for queries, keys in sizes:
        values = {atom_of(symbol(name)): size for name, size in zip("bmn", (1, queries, keys))}
        assert substitute(call.flops, values) > 50e6 and substitute(call.tasks, values) >= 100
    inputs, _ = fixed(1, 12, 12, 128, 128, 64)
    assert program_of(inputs, attend(*inputs).result, target=target).calls[0].tasks >= 100
