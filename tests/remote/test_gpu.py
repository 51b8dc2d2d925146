"""A server that lends a GPU."""

from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensmith
from tensmith import lang, remote
from tests import gpu_emulator
from tests.remote.lab import TOKEN
from tests.small_models import X, lookup, scaler

pytestmark = pytest.mark.cuda


@contextmanager
def lent(gpu):
    server = remote.Server(port=0, token=TOKEN, target="cuda", device=gpu)
    with server, remote.connect(server.address, token=TOKEN) as session:
        yield session


@pytest.fixture
def session(gpu):
    with lent(gpu) as made:
        yield made


def test_a_session_runs_on_its_gpu_and_keeps_tensors_there(session, gpu, artifact):
    assert (session.target.architecture, session.threads, session.scratchpad_bytes) == ("cuda", 1, 0)
    model, x = session.compile(scaler()), session.tensor(X)
    assert_array_equal(model.run({"x": X}), [2 * X, -X])
    y, _ = model.run({"x": X}, keep=True)
    [z] = model.run({"x": y}, ["z"], keep=True)
    assert_array_equal(model.run({"x": z}), [-4 * X, 2 * X])
    assert_array_equal(model.run({"x": session.tensor(X.astype(float))})[0], 2 * X)
    assert model.benchmark({"x": x}, repeats=2, warmup=0).repeats == 2
    assert model.profile({"x": X}, runs=1, warmup=0).machine.device == gpu
    model.close()
    assert_array_equal([x.numpy(), z.numpy()], [X, -2 * X])
    assert session.tensor(np.empty((0, 2))).numpy().shape == (0, 2)

    v = lang.var("v", (2, 3))
    with tensmith.compile(
        lang.function([v], lang.for_loop(3, lambda _, s: s + s, v)), target="cuda"
    ) as local:
        eightfold = session.load(local).get_function("main")
    assert_array_equal(eightfold(eightfold(x, keep=True)), 64 * X)

    with pytest.raises(tensmith.InputError, match="embed"):
        session.compile(lookup()).run({"ids": [9], "offsets": [0]}, keep=True)
    with pytest.raises(tensmith.UnsupportedError, match="but this device is a GPU"):
        session.load(artifact)
    with pytest.raises(tensmith.UnsupportedError, match="no scratchpad"):
        session.tensor(X, scratchpad=True)
    assert_array_equal(x.numpy(), X)


def test_kept_tensors_take_the_gpus_memory_until_they_are_closed(gpu, monkeypatch):
    monkeypatch.setenv("EMULATED_GPU", gpu_emulator.environment(memory=3 << 20)["EMULATED_GPU"])
    large = np.zeros(2 << 20, np.uint8)
    with lent(None) as session:
        with session.tensor(large), pytest.raises(tensmith.InputError, match="cuda:0 is out of memory"):
            session.tensor(large)
        session.tensor(large).close()


def test_a_server_refuses_a_gpu_that_it_lacks(gpu):
    with pytest.raises(tensmith.UnsupportedError, match="there is no GPU cuda:99"):
        remote.Server(port=0, token=TOKEN, target="cuda", device="cuda:99")
    with (
        gpu_emulator.settings(architecture=80),
        pytest.raises(tensmith.UnsupportedError, match="is sm_80, so"),
    ):
        remote.Server(port=0, token=TOKEN, target="cuda:sm_90")
