"""Feeds and results that stay on the GPU, through DLPack."""

import sys

import numpy as np
import pytest
from cuda.bindings import driver
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import tensmith
from tensmith import InputError
from tests import gpu_emulator, test_donation
from tests.runtime.cuda.foreign import checked, fields, library_on
from tests.small_models import X, parse, scaler

pytestmark = pytest.mark.cuda


@pytest.fixture
def other(gpu):
    with library_on(0) as library:
        yield library


@pytest.fixture
def model(gpu):
    with tensmith.compile(scaler(), target="cuda") as compiled:
        yield compiled


def test_a_feed_on_the_gpu_gives_tensors_there_which_outlive_the_model(other, model):
    x = other.tensor(X)
    references = sys.getrefcount(x.twin)
    y, z = model.run({"x": x})
    references -= sys.getrefcount(x.twin)
    assert references == 0  # its capsule has been given back
    assert isinstance(y, tensmith.Tensor) and (y.device, y.shape, y.dtype) == ("cuda:0", (2, 3), np.float32)
    for _ in range(6):
        y, z = model.run({"x": y})
    model.close()
    assert_array_equal(
        [other.read(y), z.numpy(), np.from_dlpack(y, device="cpu")], [128 * X, -64 * X, 128 * X]
    )
    capsule = y.__dlpack__()
    del y, z
    assert tensmith.live_resources()["gpu tensors"] == 1
    del capsule
    assert "gpu tensors" not in tensmith.live_resources()


def test_nothing_crosses_the_bus_but_the_error_record_and_graphs_are_replayed(other, model):
    feeds = [other.tensor(np.full((1000, 3), value, np.float32)) for value in range(7)]
    for value, x in enumerate(feeds):  # each at a new address, as is each result
        feeds[value] = model.run({"x": x})[0]
    assert [other.read(y).mean() for y in feeds] == [*range(0, 14, 2)]
    before = gpu_emulator.counters()
    model.run({"x": x})
    changes = {name: count - before[name] for name, count in gpu_emulator.counters().items()}
    assert (changes["bytes_to_device"], changes["bytes_to_host"], changes["graph_launches"]) == (0, 32, 1)


@pytest.mark.parametrize(
    ("dtype", "view"),
    [
        (np.float32, lambda x: x[1:]),  # not aligned for a vector
        (np.float32, lambda x: x[:3].T),
        (np.float32, lambda x: x[::-2, ::-1]),
        (np.float32, lambda x: np.lib.stride_tricks.as_strided(x, (4, 3), (0, 4))),
        (np.float32, lambda x: x[:0]),
        (np.int64, lambda x: x),
        (bfloat16, lambda x: x[::2]),
    ],
)
def test_any_layout_or_type_gives_what_an_array_would(other, model, dtype, view):
    x = other.tensor((np.arange(60_000).reshape(-1, 3) % 101).astype(dtype), view)
    wide = x.twin.astype(np.float32)
    assert_array_equal([*map(other.read, model.run({"x": x}))], [2 * wide, -wide], strict=True)


def test_a_large_result_is_written_where_it_stays(other, model):
    x = other.tensor(np.random.default_rng(0).random((400_000, 3), np.float32))
    y, z = model.run({"x": x})
    model.close()
    assert_array_equal([other.read(y), other.read(z)], [2 * x.twin, -x.twin])


def test_booleans_and_bfloat16_cross_beside_host_arrays(other):
    graph = parse("""g (bool[3] c, bfloat16[3] a, bfloat16[3] b) => (bfloat16[3] y, bool[3] n) {
        y = Where(c, a, b) n = Not(c)
    }""")
    c, (a, b) = np.array([True, False, True]), X.astype(bfloat16)
    with tensmith.compile(graph, target="cuda") as model:
        y, n = model.run({"c": other.tensor(c), "a": other.tensor(a), "b": b})
    assert_array_equal(other.read(y), np.where(c, a, b), strict=True)
    assert_array_equal(other.read(n), ~c, strict=True)
    capsules = y.__dlpack__(), n.__dlpack__()
    assert [tuple(fields(capsule)[2]) for capsule in capsules] == [(4, 16), (6, 8)]


def test_a_cpus_model_takes_a_result_and_another_gpus_refuses_it(other, model):
    y, _ = model.run({"x": other.tensor(X)})
    with tensmith.compile(scaler()) as cpu:
        assert_array_equal(cpu.run({"x": y})[0], 4 * X)
    with tensmith.compile(scaler(), target="cuda", device="cuda:1") as second:
        for feed in (y, other.tensor(X)):
            with pytest.raises(InputError, match="'x' is on cuda:0, but the model is on cuda:1"):
                second.run({"x": feed})
    with pytest.raises(InputError, match="'x' cannot be read through DLPack"):
        model.run({"x": other.tensor(X.astype(np.complex64))})


@pytest.mark.parametrize("cut", [False, True], ids=["straight", "procedure"])
def test_a_donated_tensor_is_updated_where_it_lies(other, cut):
    feeds = test_donation.feeds_for()
    expected = test_donation.expected(**feeds)
    with tensmith.compile(test_donation.step(cut), target="cuda", donate=["a", "b"]) as model:
        for got, wanted in zip(model.run(test_donation.feeds_for()), expected, strict=True):
            assert_array_equal(got, wanted)
        a = other.tensor(feeds["a"])
        results = model.run(feeds | {"a": a})
        capsule = results[0].__dlpack__()
        assert fields(capsule)[0].value == a.address
        for got, wanted in zip(results, expected, strict=True):
            assert_array_equal(other.read(got), wanted)
        both = other.tensor(feeds["a"])  # neither may be overwritten
        results = model.run(feeds | {"a": both, "b": both})
        for got, wanted in zip(results, test_donation.expected(**feeds | {"b": feeds["a"]}), strict=True):
            assert_array_equal(other.read(got), wanted)


@pytest.mark.parametrize("lent", [False, True], ids=["default stream", "lent"])
def test_a_result_in_another_librarys_memory_waits_for_its_writes(other, lent):
    feeds, stream = test_donation.feeds_for(), int(other.stream) if lent else 0
    with tensmith.compile(test_donation.step(False), target="cuda", donate=["a"]) as model:
        a = other.tensor(feeds["a"])
        result = model.run(feeds | {"a": a})[0]
        if lent:
            result.__dlpack__(stream=stream)
        checked(driver.cuMemsetD8Async(a.address, 0, a.twin.nbytes, stream))
        y = model.run(feeds | {"a": result})[1]
    assert_array_equal(y.numpy(), test_donation.expected(**feeds | {"a": 0 * a.twin})[1])
