import gc
import os
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensmith
from tensmith import ClosedError, InputError, ModelError, RemoteError, UnsupportedError, remote
from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.base.host import host_target
from tests.remote.lab import TOKEN, folder_of, is_running
from tests.small_models import X, lookup, scaler

MIB = 1 << 20


def random_file(path, size, seed):
    path.write_bytes(np.random.default_rng(seed).bytes(size))
    return path


def test_a_remote_model_runs_as_a_local_one_does(session, artifact):
    model = session.load(artifact)
    with tensmith.load(artifact) as local:
        assert (model.inputs, model.outputs) == (local.inputs, local.outputs)
    big = np.arange(300_000, dtype=np.float32).reshape(-1, 3)
    for x in (X, X, X[:0], X[::-1], X.astype(">f8"), X.tolist(), big, np.asfortranarray(big)):
        y, z = model.run({"x": x})
        assert_array_equal(y, 2 * np.array(x, np.float32), strict=True)
        assert_array_equal(z, -np.array(x, np.float32), strict=True)
        assert y.flags.owndata and y.flags.writeable
    assert_array_equal(model.run({"x": X}, ["z"]), [-X])


def test_compile_builds_for_the_devices_target():
    with (
        remote.Server(port=0, token=TOKEN, target=(level := host_target().architecture), threads=1) as server,
        remote.connect(server.address, token=TOKEN) as session,
    ):
        assert (session.target.name, session.target.features, session.threads) == (level, (), 1)
        model = session.compile(scaler(3), shapes={"n": 2}, threads=4)
        assert (model.inputs[0].shape, model.threads) == ((2, 3), 1)
        assert_array_equal(model.run({"x": X})[0], 3 * X)


def test_a_mistake_raises_the_local_error_and_leaves_the_session_usable(session, tmp_path):
    model = session.compile(lookup())
    for feeds, outputs, message in [
        ({"ids": [9], "offsets": [0]}, None, "embed"),
        ({"ids": [1]}, None, "missing input 'offsets'"),
        ({"ids": [1.5], "offsets": [0]}, None, "must be int64"),
        ({"ids": ["a"], "offsets": [0]}, None, "real numbers"),
        ([1], None, "feeds must map"),
        ({"ids": [1], "offsets": [0]}, ["nope"], "unknown output"),
        ({"ids": [1], "offsets": [0]}, "y", "list of names"),
    ]:
        with pytest.raises(InputError, match=message):
            model.run(feeds, outputs)
    with pytest.raises(ModelError, match=r"junk\.tsm' is not a Tensmith artifact"):
        session.load(random_file(tmp_path / "junk.tsm", 100, 0))
    with pytest.raises(ModelError, match="cannot read"):
        session.load(tmp_path / "absent.tsm")
    assert_array_equal(model.run({"ids": [1], "offsets": [2]}), [[30]])
    assert not list(folder_of(session).iterdir())


def test_an_artifact_for_another_target_says_so(session):
    other = "aarch64" if session.target.architecture == "x86-64" else "x86-64"
    with (
        tensmith.compile(scaler(), target=other) as model,
        pytest.raises(RemoteError, match=f"the model was compiled for {other}, but this CPU is") as caught,
    ):
        session.load(model)
    assert isinstance(caught.value, UnsupportedError)
    with pytest.raises(UnsupportedError, match=f"cannot be a device with the target {other}"):
        remote.Server(port=0, token=TOKEN, target=other)


def test_benchmark_times_runs_on_the_device(session, artifact):
    timing = session.load(artifact).benchmark({"x": X}, seconds=0.02)
    assert timing.runs == len(timing.times_ms) >= 3
    assert 0 < timing.best_ms == min(timing.times_ms) <= timing.median_ms <= timing.p90_ms


def test_tensors_stay_on_the_device_between_calls(session, artifact):
    model, x = session.load(artifact), session.tensor(X)
    for _ in range(3):
        x, negated = model.run({"x": x}, keep=True)
    assert (x.shape, x.dtype) == ((2, 3), np.float32)
    assert_array_equal(x.numpy(), 8 * X)
    assert_array_equal(np.asarray(negated), -4 * X)
    assert_array_equal(model.run({"x": x})[0], 16 * X)


@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (300, 301)])
def test_every_type_of_tensor_comes_back_as_it_went(session, shape):
    for dtype in TENSOR_DTYPES.values():
        array = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(dtype.numpy)
        with session.tensor(array) as tensor:
            assert_array_equal(tensor.numpy(), array, strict=True)


def test_the_scratchpad_refuses_overflow_until_room_is_freed(session, artifact):
    assert session.scratchpad_bytes == 4096
    x, filler = session.tensor(X, scratchpad=True), session.tensor(np.ones(3968, np.uint8), scratchpad=True)
    with pytest.raises(InputError, match="needs 1 bytes, which overflows the scratchpad: it holds 4,096"):
        session.tensor(np.uint8(1), scratchpad=True)
    assert_array_equal(session.load(artifact).run({"x": x})[0], 2 * X)
    assert filler.numpy().all()
    x.close()
    del filler  # a handle that is dropped is freed too
    session.tensor(np.ones(4096, np.uint8), scratchpad=True)


def test_handles_are_closed_with_their_session_and_freeing_them_is_harmless(server, artifact):
    with remote.connect(server.address, token=TOKEN) as session:
        model, tensor, freed = session.load(artifact), session.tensor(X), session.load(artifact)
        assert tensmith.live_resources()["sessions"] == 1
        freed.run({"x": X})
        freed.close()
        for use in (lambda: freed.run({"x": X}), lambda: freed.benchmark({"x": X})):
            with pytest.raises(ClosedError, match="the model is closed"):
                use()
    assert session.closed and "sessions" not in tensmith.live_resources()
    for use in (lambda: model.run({"x": X}), tensor.numpy, lambda: session.load(artifact), session.__enter__):
        with pytest.raises(ClosedError, match="the session is closed"):
            use()
    with remote.connect(server.address, token=TOKEN) as later, pytest.raises(ClosedError):
        later.load(artifact).run({"x": tensor})
    for handle in (model, tensor, session) * 2:
        handle.close()


def test_the_next_person_finds_the_device_clean(server, artifact):
    with remote.connect(server.address, token=TOKEN) as first:
        first.upload(artifact, "mine")
        first.load(artifact), first.tensor(np.ones(4096, np.uint8), scratchpad=True)
        folder = folder_of(first)
        with pytest.raises(RemoteError, match=rf"busy.*\(pid {os.getpid()}\) holds it"):
            remote.connect(server.address, token=TOKEN, timeout=0.05)
    assert not folder.exists() and not is_running(first.pid)
    with remote.connect(server.address, token=TOKEN, timeout=0) as second:
        assert second.pid not in (first.pid, os.getpid())
        second.tensor(np.ones(4096, np.uint8), scratchpad=True)
        with pytest.raises(InputError, match="has no file 'mine'"):
            second.download("mine")


def test_a_session_that_is_dropped_gives_the_device_back(server):
    with pytest.warns(ResourceWarning, match="never closed"):
        remote.connect(server.address, token=TOKEN)
        gc.collect()
    remote.connect(server.address, token=TOKEN, timeout=0).close()


def test_threads_may_share_a_session(session, artifact):
    model = session.load(artifact)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda scale: model.run({"x": scale * X})[0], range(200))
    assert_array_equal(list(results), [2 * scale * X for scale in range(200)])


def test_a_forked_child_cannot_disturb_its_parents_session(session):
    tensor = session.tensor(X)
    if not (pid := os.fork()):
        try:
            tensor.numpy()
        except ClosedError:
            session.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert_array_equal(tensor.numpy(), X)


def test_a_default_socket_timeout_does_not_cut_calls_short(server, artifact):
    socket.setdefaulttimeout(0.05)
    try:
        with remote.connect(server.address, token=TOKEN) as session:
            assert session.load(artifact).benchmark({"x": X}, seconds=0.15).runs
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.parametrize("size", [0, 1, 9 * MIB + 1])
def test_files_stream_both_ways_with_progress(session, tmp_path, size):
    source, reports = random_file(tmp_path / "data.bin", size, 1), []
    tracemalloc.start()
    assert session.upload(source, progress=lambda *report: reports.append(report)) == size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * MIB
    assert reports == sorted(reports) and (reports[0], reports[-1]) == ((0, size), (size, size))
    session.download("data.bin", tmp_path / "back.bin", progress=True)
    assert (tmp_path / "back.bin").read_bytes() == session.download("data.bin") == source.read_bytes()


def test_an_uploaded_artifact_loads_by_name(session, artifact):
    session.upload(artifact, "there.tsm")
    assert_array_equal(session.load("there.tsm").run({"x": X})[1], -X)


def test_the_cache_skips_uploads_and_drops_the_least_recently_used(server, tmp_path):
    a, b, c = (random_file(tmp_path / name, 2 * MIB, ord(name)) for name in "abc")
    with remote.connect(server.address, token=TOKEN) as session:
        assert [session.upload(each) for each in (a, b, a, c)] == [2 * MIB, 2 * MIB, 0, 2 * MIB]
        assert sorted(path.name for path in folder_of(session).iterdir()) == ["a", "b", "c"]
    with remote.connect(server.address, token=TOKEN) as session:
        assert [session.upload(each, "copy") for each in (a, c, b)] == [0, 0, 2 * MIB]
        changed = bytearray(c.read_bytes())
        changed[5000] ^= 1  # where the fingerprint does not look
        c.write_bytes(changed)
        assert session.upload(c) == 2 * MIB and session.download("c") == changed
    assert sum(path.stat().st_size for path in server.folder.glob("*/cache/*")) <= 5 * MIB


def test_an_upload_that_fails_leaves_no_file(session, tmp_path):
    source = random_file(tmp_path / "data", 2 * MIB, 2)
    with pytest.raises(ZeroDivisionError):
        session.upload(source, progress=lambda done, total: done and 1 / 0)
    with pytest.raises(InputError, match="shrank"):
        session.upload(source, progress=lambda done, total: os.truncate(source, MIB))
    with pytest.raises(RemoteError, match=r"cannot store .* No space"):
        session._connection.ask("upload", name="vast", size=1 << 60)
    with pytest.raises(InputError, match="not a regular file"):
        session.upload(tmp_path)
    assert not list(folder_of(session).iterdir())


def test_file_names_cannot_leave_the_sessions_folder(session, tmp_path):
    outside = random_file(tmp_path / "outside", 10, 3)
    (folder_of(session) / "link").symlink_to(outside)
    for name in (
        "../x",
        "..",
        ".",
        "",
        str(outside),
        "a/../../x",
        "..\\x",
        "a\0b",
        "x" * 256,
        "link",
        "\udc80",
    ):
        with pytest.raises(RemoteError, match="not the name of a file in the session's folder"):
            session.upload(outside, name)
        with pytest.raises(RemoteError, match="not the name of a file in the session's folder"):
            session.download(name, tmp_path / "stolen")
    assert os.listdir(tmp_path) == ["outside"]
