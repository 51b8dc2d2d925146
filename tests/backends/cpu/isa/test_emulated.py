"""The kernels for instructions that this machine may lack: Arm's under QEMU, and x86's under a runner.

`TENSMITH_X86_RUNNER` is a command that runs a static program on an emulated Sapphire Rapids.
"""

import os

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import tensmith
from benchmarks.engines import onnxruntime_session, relative_error
from tests.cross import models
from tests.cross.devices import served
from tests.small_models import parse
from tests.system import require

pytestmark = pytest.mark.isa

AMX, ARM = "x86-64:sapphirerapids", "aarch64:neoverse-v1"
ROWS = (1, 2, 9, 16, 17, 33, 70)
CONVOLUTION = "Conv<pads = [1, 1, 1, 0], strides = [1, 2], group = 2>"


@pytest.fixture(scope="module", params=[ARM, AMX, "x86-64:znver4", "x86-64-v4"])
def session(request):
    runner = "qemu-aarch64 -cpu max" if request.param == ARM else os.environ.get("TENSMITH_X86_RUNNER")
    require(runner, "TENSMITH_X86_RUNNER is not set")
    with served(request.param, runner) as borrow, borrow() as session:
        yield session


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def reference(source, **feeds):
    return onnxruntime_session(source.SerializeToString(), 1, {}).run(None, feeds)[0]


def test_whole_models_match_the_host(session):
    for make in (models.cnn, models.transformer_block, models.quantised, models.low_precision_weights):
        source, feeds = make()
        with tensmith.compile(source) as host, session.compile(source) as model:
            assert max(map(relative_error, model.run(feeds), host.run(feeds))) < 1e-4


@pytest.mark.parametrize(("dtype", "depth", "columns"), [("uint8", 188, 75), ("int8", 64, 16)])
def test_products_of_bytes_are_exact(session, dtype, depth, columns):
    rng, limits = np.random.default_rng(depth), np.iinfo(dtype)
    w = rng.integers(-128, 128, (depth, columns), np.int8)
    w[:, 0], w[:, 1] = -128, 127
    source = parse(f"g ({dtype}[m, {depth}] x) => (int32[m, {columns}] y) {{ y = MatMulInteger(x, w) }}", w=w)
    with session.compile(source) as model:
        for rows in ROWS:
            x = rng.integers(limits.min, limits.max + 1, (rows, depth), dtype)
            x[0] = limits.max
            assert_array_equal(model.run({"x": x})[0], x.astype(int) @ w.astype(int))


def test_a_residual_block_of_bytes_is_exact(session):
    source, feeds = models.requantised("uint8")
    with tensmith.compile(source) as host, session.compile(source) as model:
        assert_array_equal(model.run(feeds)[0], host.run(feeds)[0])


@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 1e-4), ("int8", 2e-2)])
def test_rounded_matmuls_are_close_and_keep_their_rows_apart(session, precision, tolerance):
    """The operands are bfloat16's already, so that only int8 has much to round."""
    x, w = (each.astype(bfloat16).astype(np.float32) for each in (normal(max(ROWS), 250), normal(250, 75)))
    source, expected = parse("g (float[m, 250] x) => (float[m, 75] y) { y = MatMul(x, w) }", w=w), x @ w
    x[5, 249] = np.nan
    with session.compile(source, precision=precision) as model:
        (whole,) = model.run({"x": x})
        for rows in ROWS[:-1]:
            assert_array_equal(model.run({"x": x[:rows]})[0], whole[:rows])
    assert np.isnan(whole[5]).all()
    assert relative_error(np.delete(whole, 5, 0), np.delete(expected, 5, 0)) < tolerance


@pytest.mark.parametrize(("precision", "tolerance"), [("fast", 1e-4), ("int8", 2e-2)])
def test_so_are_convolutions(session, precision, tolerance):
    x, w = (
        each.astype(bfloat16).astype(np.float32) for each in (normal(1, 120, 5, 15), normal(66, 60, 3, 3))
    )
    source = parse(f"g (float[1, 120, 5, n] x) => (float[1, 66, 5, ?] y) {{ y = {CONVOLUTION}(x, w) }}", w=w)
    with session.compile(source, precision=precision) as model:
        assert relative_error(model.run({"x": x})[0], reference(source, x=x)) < tolerance
