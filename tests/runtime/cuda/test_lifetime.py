"""Whatever a model takes from the driver it gives back at `close()`, with the garbage collector off."""

import gc
import itertools
import re
from contextlib import contextmanager

import numpy as np
import pytest

import tensmith
from tensmith import InputError, TensmithError
from tests import gpu_emulator
from tests.runtime.cuda.foreign import checked, driver, library_on
from tests.small_models import X, parse

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]

STRAIGHT = "g (float[n, 3] x) => (float[n, 3] y) { s = ReduceSum(x) t = Add(x, s) y = Mul(t, w) }"
LOOP = """g (float[n, 3] x) => (float[n, 3] y) {
    y = Loop(two, , x) <body = b (int64 i, bool c, float[n, 3] v) => (bool d, float[n, 3] u) {
        d = Identity(c) s = ReduceSum(v) u = Add(v, s)
    }>
}"""
OUTER = (
    "g (float[n, 1] x, float[1, m] z) => (float[n, m] y) { t = MatMul(x, z) s = ReduceSum(t) y = Add(t, s) }"
)


@pytest.fixture(params=[STRAIGHT, LOOP], ids=["straight", "loop"])
def artifact(request, tmp_path):
    with tensmith.compile(parse(request.param, w=X[1], two=np.array(2)), target="cuda") as model:
        model.save(tmp_path / "model.tsm")
    return tmp_path / "model.tsm"


@pytest.fixture
def other(gpu):
    """It also keeps the context alive, whose end would hide a leak."""
    with library_on(0) as library:
        yield library


@contextmanager
def leaving_nothing():
    def held():
        checked(driver.cuCtxSynchronize())
        return gpu_emulator.live(), tensmith.live_resources()

    gc.disable()
    try:
        before = held()
        yield
        assert held() == before
    finally:
        gc.enable()


def cycle(artifact, on_gpu):
    with tensmith.load(artifact) as model:
        results = [model.run({"x": x})[0] for x in (X, X, X, X, on_gpu)]
        model._executable.trace({"x": X})
    return [*map(np.asarray, results)]


def test_a_hundred_cycles_leave_nothing(artifact, other):
    x = other.tensor(X)
    with leaving_nothing():
        for _ in range(100):
            cycle(artifact, x)


def test_a_failure_of_each_driver_call_in_turn_leaves_nothing(artifact, other):
    with tensmith.load(artifact) as model:
        x = model.run({"x": other.tensor(X)})[0]
    expected, names = cycle(artifact, x), set()
    for number in itertools.count(1):
        with leaving_nothing(), gpu_emulator.failing(number) as failed:
            try:
                np.testing.assert_array_equal(cycle(artifact, x), expected)
            except TensmithError as error:
                assert "CUDA_ERROR_UNKNOWN" in str(error)
        if not failed:
            break
        names.update(failed)
    assert {"cuModuleUnload", "cuLaunchKernel", "cuMemFreeAsync", "cuEventRecord"} <= names


def test_running_out_of_memory_says_how_much_and_leaves_no_arena(other):
    def feeds(n):
        return {"x": np.ones((n, 1), np.float32), "z": np.ones((1, n), np.float32)}

    with leaving_nothing(), gpu_emulator.settings(memory=64 << 20):
        with tensmith.compile(parse(OUTER), target="cuda") as model:
            for n in (5000, 3000):  # the arena fails, and then the output
                model.run(feeds(100))
                with pytest.raises(InputError, match="out of memory") as raised:
                    model.run(feeds(n))
                asked, held = re.findall(
                    r"([\d,]+) bytes were asked for, and Tensmith held ([\d,]+)", str(raised.value)
                )[0]
                assert int(asked.replace(",", "")) >= 4 * n * n and int(held.replace(",", "")) > 0
                assert gpu_emulator.live()["bytes"] < 40_000  # the weights and the error record
            assert model.run(feeds(2))[0].tolist() == [[5, 5], [5, 5]]
        large = parse(
            "g (float[n] x) => (float[n] y) { y = Mul(x, w) }", w=np.arange(17 << 20, dtype=np.float32)
        )
        with pytest.raises(InputError, match=r"no room for the weights.*71,303,168 bytes were asked for"):
            tensmith.compile(large, target="cuda", shapes={"n": 17 << 20})
        del raised


def test_one_huge_request_leaves_nothing_behind(other):
    with tensmith.compile(parse(OUTER), target="cuda") as model:
        for n in (10, 3000):
            model.run({"x": np.ones((n, 1), np.float32), "z": np.ones((1, n), np.float32)})
        assert gpu_emulator.live()["bytes"] < 1 << 20
