"""The emulator on what `nvcc` makes of NVIDIA's libraries, which share no misreading with Tensmith."""

import functools
import math
import re
import subprocess
from importlib.metadata import files
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose, assert_array_equal

from tests import gpu_emulator
from tests.gpu_emulator.gpu import DriverError, run

pytestmark = pytest.mark.cuda

THREADS = 128
GEMMS = {
    np.float16: ("half_t", "float", "RowMajor", "RowMajor"),
    bfloat16: ("bfloat16_t", "float", "ColumnMajor", "ColumnMajor"),
    np.int8: ("int8_t", "int", "RowMajor", "ColumnMajor"),
}


@pytest.fixture(autouse=True)
def with_a_driver_as_new_as_nvcc():
    with gpu_emulator.settings(driver_version=13990):
        yield


def installed(package, ending):
    return next(file.locate() for file in files(package) if file.match(ending))


@functools.cache
def ptx_of(name, *flags):
    cutlass = installed("nvidia-cutlass", "include/cutlass/cutlass.h").parents[1]
    command = [
        installed("nvidia-cuda-nvcc", "bin/nvcc"),
        "-ptx",
        "-arch=sm_80",
        "-std=c++17",
        "-w",
        "-DNDEBUG",
    ]
    command += ["--expt-relaxed-constexpr", f"-I{cutlass}", *flags, Path(__file__).with_name(name), "-o", "-"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def gemm_ptx(dtype):
    names = "ELEMENT", "SUM", "LAYOUT_A", "LAYOUT_B"
    return ptx_of("gemm.cu", *(f"-D{name}={value}" for name, value in zip(names, GEMMS[dtype])))


def is_exact(ptx, dtype):
    """On small integers, whose sums are the same in any order, at sizes that fill no tile."""
    (m, n, k), rng = (72, 88, 400), np.random.default_rng(0)
    a, b = rng.integers(-8, 9, (m, k)), rng.integers(-8, 9, (k, n))
    stored = [
        (x if layout == "RowMajor" else x.T).astype(dtype) for x, layout in zip((a, b), GEMMS[dtype][2:])
    ]
    c = np.zeros((m, n), np.int32 if dtype is np.int8 else np.float32)
    *_, c = run(ptx, *stored, c, *np.int32([m, n, k]), grid=(2, 2), block=THREADS, shared=48 * 1024)
    return np.array_equal(c, a @ b)


def library_kernel(name, *arrays):
    return run(ptx_of("libraries.cu"), *arrays, name=name, block=THREADS)


@pytest.mark.parametrize("dtype", GEMMS, ids=lambda dtype: dtype.__name__)
def test_cutlass_multiplies_exactly_in_every_order_with_no_bank_conflict(dtype):
    ptx = gemm_ptx(dtype)
    assert all(instruction in ptx for instruction in ("cp.async", "ldmatrix", "mma.sync"))
    for order in gpu_emulator.ORDERS:
        with gpu_emulator.settings(order=order):
            assert is_exact(ptx, dtype)
    with gpu_emulator.counting() as launches:
        is_exact(ptx, dtype)
    [launch] = launches
    assert any(site.mmas for site in launch.main_loop())
    assert not any(site.bank_conflicts for site in launch.main_loop())


def test_a_damaged_pipeline_is_noticed():
    ptx = gemm_ptx(np.float16)
    weaker_wait = re.sub(r"(?<=cp.async.wait_group )\d+", lambda count: str(int(count[0]) + 1), ptx)
    for damaged in (weaker_wait, ptx.replace(".trans", ""), re.sub(r"bar\.sync\s+0;", "", ptx)):
        assert damaged != ptx and not is_exact(damaged, np.float16)
    with pytest.raises(DriverError, match="out-of-bounds shared"):
        run(ptx, *np.zeros((3, 64, 64), np.float32), *np.int32([64, 64, 64]), block=THREADS, shared=1024)


def test_cub_sorts_scans_and_reduces():
    rng = np.random.default_rng(0)
    keys, values = rng.standard_normal(2 * THREADS, np.float32), rng.integers(-(2**40), 2**40, THREADS)
    assert_array_equal(library_kernel("sort", keys)[0], np.sort(keys))
    running, total = library_kernel("sums", values, np.int32([3]))
    assert_array_equal(running, values.cumsum())
    assert total == np.append(values, 3).astype(np.int32).sum(dtype=np.int32)


def test_libdevice_is_as_accurate_as_it_promises():
    x = np.random.default_rng(0).uniform(-20, 20, THREADS).astype(np.float32)
    _, results = library_kernel("functions", x, np.zeros((10, THREADS), np.float32))
    v, a = x.astype(np.float64), abs(x).astype(np.float64)
    expected = [np.exp(v), np.log(a), np.sin(v), np.tanh(v), [*map(math.erf, v)], a ** np.float32(1.7)]
    expected += [np.sqrt(a), 3 / v, np.fmod(v, np.float32(0.7)), np.exp(v)]
    assert_allclose(results, expected, rtol=4 * np.finfo(np.float32).eps)


def test_conversions_round_to_even():
    edges = [0.5, 1.5, -2.5, 2049, 2051, 257, 259, 65520, 2.0**-25, 3 * 2.0**-25, -0.0]
    x = np.float32([*edges, *np.random.default_rng(0).normal(0, 100, THREADS - len(edges))])
    outputs = [np.zeros(THREADS, dtype) for dtype in (np.float16, bfloat16, np.int32)]
    _, half, brain, nearest = library_kernel("conversions", x, *outputs)
    with np.errstate(over="ignore"):
        assert half.tobytes() == x.astype(np.float16).tobytes()
    assert brain.tobytes() == x.astype(bfloat16).tobytes()
    assert_array_equal(nearest, np.rint(x))


def test_integer_arithmetic():
    x, y = np.random.default_rng(0).integers(-(2**31), 2**31, (2, THREADS), np.int32)
    y = y >> np.arange(THREADS, dtype=np.int32) % 24
    *_, results = library_kernel("integers", x, y, np.zeros((8, THREADS), np.int32))
    dots = (x.view(np.int8).astype(int) * y.view(np.int8)).reshape(-1, 4).sum(1)
    expected = [np.trunc(x / y), np.fmod(x, y), np.trunc(x / 7), x.astype(int) * y >> 32]
    expected += [np.bitwise_count(x.view(np.uint32)), x >> (y & 31), dots + 5, x.byteswap()]
    assert_array_equal(results, expected)
