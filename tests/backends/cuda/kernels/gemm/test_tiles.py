"""Every option gives the right answer, and the first choices have the properties that make a GPU fast."""

import re
import subprocess
from importlib.metadata import files

import numpy as np
import pytest

from tensmith.backends.cuda.kernels.gemm import tiles
from tensmith.ir.expr.size import leaves, substitute
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, gelu
from tensmith.ops.products import conv, matmul
from tensmith.ops.windows import Window
from tests.backends.cuda.kernels.compiled import Compiled, gpu_target, rounded
from tests.compiler.harness import normal, program_of, tensor

SHAPES = [(False, shape) for shape in tiles._THREAD_TILES] + [(True, shape) for shape in tiles._WARP_TILES]


def spilled_bytes(ptx, gpu, folder):
    ptxas = next(file.locate() for file in files("nvidia-cuda-nvcc") if file.name == "ptxas")
    (folder / "kernel.ptx").write_text(ptx)
    command = [ptxas, "-v", "-arch", gpu, "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return [int(count) for count in re.findall(r"(\d+) bytes (?:stack frame|spill)", report)]


def offer_only(monkeypatch, shape):
    for name in ("_THREAD_TILES", "_WARP_TILES"):
        monkeypatch.setattr(tiles, name, [shape])


def assert_reads_well(launch):
    assert sum(site.shared_requests for site in launch.main_loop()) > 0
    assert sum(site.bank_conflicts for site in launch.main_loop()) == 0
    assert launch.used_bytes >= 0.9 * launch.fetched_bytes


@pytest.mark.parametrize(("fast", "shape"), SHAPES, ids=str)
def test_each_tile_is_right_and_has_no_bank_conflicts(fast, shape, monkeypatch):
    offer_only(monkeypatch, shape)
    number = SHAPES.index((fast, shape))
    m, k, n = shape.rows + 5, 400, shape.columns + 16
    a, b = tensor("a", m, k), tensor("b", k, n)
    x, w = rounded(normal(m, k)), rounded(normal(k, n))
    if number % 2:  # a weight lies by depth, and an input by column
        compiled, case = Compiled([a], matmul(a, constant(w)), fast=fast, splits=1), [x]
    else:
        compiled, case = Compiled([a, b], matmul(a, b), fast=fast, splits=1), [x, w]
    assert_reads_well(compiled.check(lambda *_: x.astype(float) @ w, case).launches(*case)[-1])


@pytest.mark.parametrize(("fast", "choice"), [(False, "stages"), (True, "splits"), (True, "tile")])
def test_each_offered_option_is_right(fast, choice):
    a, x, w = tensor("a", 33, 1504), rounded(normal(33, 1504)), rounded(normal(1504, 47))
    y = matmul(a, constant(w))
    options = Compiled([a], y, fast=fast).options[choice]
    assert len(options) >= 3
    for option in options:
        Compiled([a], y, fast=fast, **{choice: option}).check(lambda x: x @ w, [x])


@pytest.mark.parametrize(("fast", "gpu"), [(False, "sm_80"), (True, "sm_90")])
def test_large_products_do_not_spill(fast, gpu, tmp_path):
    a, b, image = tensor("a", 4096, 4096), tensor("b", 4096, 4096), tensor("image", "n", 56, 56, 128)
    windows = (Window(3, 56, before=1),) * 2
    y = conv(image, constant(normal(3, 3, 128, 256)), windows=windows, groups=1)
    for inputs, output in [([a, b], matmul(a, b)), ([image], gelu(add(y, constant(normal(256)))))]:
        ptx = Compiled(inputs, output, fast=fast, gpu=gpu).ptx[-1]
        assert "cp.async" in ptx and spilled_bytes(ptx, gpu, tmp_path) == [0, 0, 0]


@pytest.mark.parametrize("fast", [False, True], ids=["exact", "fast"])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(128, 768, 768), (49, 4608, 512), (3136, 128, 64), (64, 8192, 50), (1, 8192, 3072), ("m", 384, 1536)],
)
def test_a_product_of_50_mflop_has_100_blocks_and_fits_the_smallest_gpu(m, k, n, fast):
    a, w = tensor("a", m, k), constant(np.broadcast_to(np.float32(1), (k, n)))
    call = program_of([a], matmul(a, w), target=gpu_target(fast=fast)).calls[-1]
    for rows in (43, 128, 500):
        assert substitute(call.tasks, dict.fromkeys(leaves(call.tasks), rows)) >= 100
    small = gpu_target(fast=fast, gpu="sm_86")
    assert (
        program_of([a], matmul(a, w), target=small).calls[-1].kernel.geometry.shared_bytes <= small.l1_bytes
    )
