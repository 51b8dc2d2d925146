"""The benchmark models on a GPU, for `make verify-cuda`. The tests print the figures of docs/cuda.md."""

import os
import re
import time

import numpy as np
import pytest

import tensmith
from benchmarks import models
from benchmarks.yardsticks import with_rounded_operands
from tests import gpu_emulator
from tests.backends.cuda.kernels.gemm.test_tiles import spilled_bytes

pytestmark = pytest.mark.skipif(
    os.environ.get("TENSMITH_CONFORMANCE") != "all", reason="part of `make verify-cuda`"
)

PRECISIONS = "exact", "fast"
PRODUCT = re.compile("matmul|conv|attention|linear")


def shapes_of(feeds):
    return {name: x.shape for name, x in feeds.items()}


def assert_close_to_the_cpu(name, precision, feeds, results):
    """`fast` may be twice as far off as the rounding alone puts ONNX Runtime, since that is chaotic."""
    with tensmith.compile(models.path(name)) as cpu:
        exact = cpu.run(feeds)

    def error(outputs):
        return max(np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(outputs, exact, strict=True))

    limit = 1e-4 if precision == "exact" else 2 * error(with_rounded_operands(name).run(None, feeds))
    print(f"\n{name} {precision}: relative L2 error {error(results):.1e}, limit {limit:.1e}")
    assert error(results) < limit


@pytest.mark.parametrize("gpu_name", ["sm_80", "sm_90"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", models.NAMES)
def test_every_kernel_assembles_and_no_product_spills(name, precision, gpu_name, tmp_path):
    path, shapes, start = models.path(name), shapes_of(models.feeds(name)), time.perf_counter()
    with tensmith.compile(path, shapes=shapes, target=f"cuda:{gpu_name}", precision=precision) as model:
        seconds = time.perf_counter() - start
        with model._executable.artifact() as artifact:
            texts = bytes(artifact.section("ptx")).decode().split("\0")
            kernels = dict(zip((kernel.name for kernel in artifact.manifest.gpu_kernels), texts))
    print(f"\n{name} {precision} {gpu_name}: {len(kernels)} kernels in {seconds:.1f} s")
    spilling = [kernel for kernel, text in kernels.items() if any(spilled_bytes(text, gpu_name, tmp_path))]
    assert not [*filter(PRODUCT.search, spilling)]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["resnet50", "mobilenetv2", "minilm", "gpt2"])
def test_it_matches_the_cpu_and_uses_the_gpu_well(name, precision):
    feeds = models.feeds(name)
    options = {"shapes": shapes_of(feeds), "target": "cuda", "precision": precision}
    with tensmith.compile(models.path(name), **options) as model, gpu_emulator.counting() as launches:
        trace = model._executable.trace(feeds)
    assert_close_to_the_cpu(name, precision, feeds, trace.outputs)
    products = [(call, x) for call, x in zip(trace.calls, launches, strict=True) if PRODUCT.search(call.name)]
    used = sum(x.used_bytes for x in launches) / sum(x.fetched_bytes for x in launches)
    fewest = min((x.blocks for call, x in products if call.flops > 50e6), default=100)
    print(f"{len(launches)} launches use {used:.1%} of what they fetch; large products have {fewest}+ blocks")
    assert used >= 0.9 and fewest >= 100
    assert not {x.kernel for _, x in products if any(site.bank_conflicts for site in x.main_loop())}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_one_compile_of_minilm_serves_several_sizes(precision):
    with tensmith.compile(models.path("minilm"), target="cuda", precision=precision) as model:
        for lengths in ([1], [7], [33, 5, 20], [130]):
            feeds = models.text_feeds(np.random.default_rng(0), lengths, lengths[0])
            assert_close_to_the_cpu("minilm", precision, feeds, model.run(feeds))
