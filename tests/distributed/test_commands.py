"""Queued commands, DRefs, shards and models."""

import os
import pickle
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import tensmith
from tensmith import ClosedError, InputError, ModelError, TensmithError, UnsupportedError, WorkerError
from tensmith.distributed import ProcessSession, Session, ThreadSession, current_worker
from tests.distributed.kinds import open_session
from tests.small_models import X, scaler


def test_a_module_s_function_gets_each_worker_s_own_values(session, tmp_path, monkeypatch, kind) -> None:
    name = f"steps_{kind}"
    (tmp_path / f"{name}.py").write_text(
        "from tensmith.distributed import current_worker\n"
        "def step(mine, total, scale):\n"
        "    current_worker().allreduce(mine, total, op='sum')\n"
        "    return float(mine[0] + scale * total[0])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)  # after the workers started
    session.import_module(name)
    parts, total = session.scatter(np.float32([[1], [2], [3]])), session.empty(1)
    result = session.get_global_func(f"{name}.step")(parts, total, scale=10)
    assert [result.value(worker=rank) for rank in range(3)] == [61, 62, 63]


def test_commands_run_in_order_without_making_the_controller_wait(session: Session, tmp_path: Path) -> None:
    def wait_for(path: Path) -> list[int]:
        while not path.exists():
            time.sleep(0.005)
        return []

    log = session.call(wait_for, tmp_path / "go")
    for number in range(2000):  # more than a socket holds
        session.call(list.append, log, number)
    big = session.broadcast(np.ones(1 << 20))
    (tmp_path / "go").touch()
    assert log.value(2) == list(range(2000))
    assert big.numpy(1).sum() == 1 << 20


def test_copies_go_to_and_from_one_worker_and_never_alias(session: Session) -> None:
    tensor, array = session.broadcast(np.zeros((2, 3), np.float32)), X.copy()
    session.copy_to_worker(array, tensor, worker=1)
    array[:] = 99
    session.copy_from_worker(tensor, worker=1)[:] = 99
    np.testing.assert_array_equal(session.gather(tensor), [0 * X, X, 0 * X])


def test_drefs_stand_for_values_at_any_depth_and_can_be_indexed(session: Session) -> None:
    ranks = session.call(lambda: {"rank": current_worker().rank})
    assert session.call(lambda tree: tree["a"][0] + 1, {"a": [ranks["rank"]]}).value(2) == 3
    assert session.scatter(np.arange(3)).numpy(2).shape == ()
    with pytest.raises(TypeError, match="cannot be iterated"):
        _first, _second = ranks


def test_a_value_goes_when_its_dref_is_freed_or_dropped(session: Session) -> None:
    freed, dropped = session.empty(1000), session.empty(1000)
    watchers = session.call(lambda *arrays: list(map(weakref.ref, arrays)), freed, dropped)
    alive = session.call(lambda: lambda watchers: [watcher() is not None for watcher in watchers])
    assert alive(watchers).value() == [True, True]
    freed.free()
    freed.free()
    assert alive(watchers).value() == [False, True]
    del dropped
    assert alive(watchers).value() == [False, False]
    with pytest.raises(ClosedError, match="has been freed"):
        freed.numpy()


def test_threads_may_share_a_session(session: Session) -> None:
    def total(number: int) -> float:
        tensor = session.broadcast(np.float32(number))
        session.allreduce(tensor, tensor)
        return float(tensor.numpy(number % 3))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(40))) == [3 * number for number in range(40)]


def test_each_worker_reads_its_shard(session: Session, tmp_path: Path) -> None:
    weight = np.arange(70).reshape(7, 10).astype(ml_dtypes.bfloat16)
    save_file({"weight": weight, "pair": np.int8([1, 2])}, path := tmp_path / "model.safetensors")
    for shards, expected in [
        (session.load_shard(path, "weight"), np.array_split(weight, 3)),
        (session.load_shard(path, "weight", axis=-1, sizes=[6, 0, 4]), np.split(weight, [6, 6], axis=1)),
        (session.load_shard(path, "weight", axis=None), [weight] * 3),
        (session.load_shard(path, "pair"), np.array_split(np.int8([1, 2]), 3)),
    ]:
        for rank, part in enumerate(expected):
            np.testing.assert_array_equal(shards.numpy(rank), part, strict=True)

    (tmp_path / "short").write_bytes(path.read_bytes()[:-3])
    for arguments, options, message in [
        ((path, "bias"), {}, "no tensor 'bias'"),
        ((path, "weight"), {"axis": 2}, "no axis 2"),
        ((path, "weight"), {"sizes": [1, 2, 3]}, "must divide 7 slices"),
        ((tmp_path / "absent", "weight"), {}, "cannot read"),
        ((tmp_path / "short", "weight"), {}, "cannot read"),
    ]:
        with pytest.raises(WorkerError, match=message):
            session.load_shard(*arguments, **options).value()


def test_a_worker_never_holds_more_than_its_shard(tmp_path: Path) -> None:
    def growth_in_kib(path: Path) -> int:
        def peak() -> int:
            return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

        import safetensors  # noqa: F401

        before = peak()
        current_worker().load_shard(path, "weight", sizes=[1, 63])
        return peak() - before

    save_file({"weight": np.ones((64, 1 << 20), np.uint8)}, tmp_path / "model")
    with ProcessSession(2) as session:
        assert session.call(growth_in_kib, tmp_path / "model").value(0) < 16 << 10


def test_a_model_is_compiled_once_and_runs_on_every_worker(session: Session, kind: str) -> None:
    model = session.compile(scaler(2), shapes={"n": 2})
    outputs = model.run({"x": session.scatter([X, 2 * X, 3 * X])}, ["y"])
    np.testing.assert_array_equal(session.gather(outputs[0]), [2 * X, 4 * X, 6 * X])
    if kind != "thread":
        assert not session.gather(session.call(lambda: "onnx" in sys.modules)).any()
    resources = session.call(tensmith.live_resources).value()
    model.free()
    session.sync()
    assert session.call(tensmith.live_resources).value().get("models", 0) < resources["models"]


def test_workers_load_one_artifact_or_one_each(session: Session, tmp_path: Path, monkeypatch) -> None:
    for factor in (2, 3):
        with tensmith.compile(scaler(factor)) as model:
            model.save(tmp_path / f"{factor}.tsm")
    monkeypatch.chdir(tmp_path)
    for paths, factors in [("3.tsm", [3, 3, 3]), (["2.tsm", "3.tsm", Path("2.tsm")], [2, 3, 2])]:
        outputs = session.load(paths).run({"x": X})
        np.testing.assert_array_equal(session.gather(outputs[0]), [factor * X for factor in factors])


def test_mistakes_are_refused_before_anything_is_queued(session: Session) -> None:
    tensor, (first, rest) = session.empty(3), session.split([[0], [1, 2]])
    for mistake, message in [
        (lambda: session.empty(-1), "not negative"),
        (lambda: session.empty(1, "float99"), "not a dtype"),
        (lambda: session.scatter(np.ones(4)), "each of 3 workers"),
        (lambda: session.allreduce(tensor, np.ones(3)), "receive must be a DRef"),
        (lambda: session.allreduce(tensor, tensor, "mean"), "op must be one of"),
        (lambda: session.broadcast(tensor, tensor, root=3), "root must be a rank from 0 to 2"),
        (lambda: tensor.numpy(worker=-1), "worker must be a rank"),
        (lambda: session.call(print, threading.Lock()), "cannot send the function or its arguments"),
        (lambda: session.call(lambda: session), "use current_worker"),
        (lambda: session.call("steps.step"), "cannot call"),
        (lambda: session.get_global_func("__main__.step"), "never import the running script"),
        (lambda: session.load(["a.tsm"]), "each of 3 workers"),
        (lambda: session.split(2), "cannot be split into 2"),
        (lambda: session.split([[0, 1], [1, 2]]), "each of 3 ranks once"),
        (lambda: rest.call(print, first.empty(1)), r"no value on workers \[1, 2\]"),
        (lambda: pickle.dumps(tensor), "cannot be pickled"),
        (lambda: np.asarray(tensor), "fetch one with numpy"),
        (lambda: tensor.numpy(np.arange(2)), "worker must be a rank"),
        (lambda: session.empty([1] * 65), "at most 64 integers"),
        (lambda: session.load("a\0b"), "not a valid path"),
    ]:
        with pytest.raises(InputError, match=message):
            mistake()
    for text in (["text"], np.array(["text"], np.dtypes.StringDType())):
        with pytest.raises(UnsupportedError, match="take numbers"):
            session.broadcast(text)
    with pytest.raises(ModelError):
        session.compile(b"not a model")
    with ThreadSession(1) as other, pytest.raises(InputError, match="another session"):
        other.call(print, tensor)
    session.sync()


@pytest.mark.parametrize(
    "options",
    [{"num_workers": 0}, {"num_workers": 2.0}, {"threads": 0}, {"algorithms": []}, {"shutdown_timeout": -1}],
)
def test_bad_options_start_nothing(options: dict[str, object]) -> None:
    before = tensmith.live_resources()
    with pytest.raises(InputError, match=next(iter(options))):
        ProcessSession(**{"num_workers": 2} | options)
    assert tensmith.live_resources() == before


def test_the_controller_is_no_worker(session: Session) -> None:
    with pytest.raises(TensmithError, match="only in a function that a session calls"):
        current_worker()


def test_workers_on_one_host_divide_its_cores(monkeypatch: pytest.MonkeyPatch) -> None:
    cpus = os.sched_getaffinity(0)
    monkeypatch.setenv("TENSMITH_NUM_THREADS", str(len(cpus)))
    with ProcessSession(2) as session:
        shares = session.call(lambda: (tensmith.threads.count(), os.sched_getaffinity(0)))
        (threads, first), (_, second) = shares.value(0), shares.value(1)
    assert threads == max(len(cpus) // 2, 1)
    assert first | second == cpus and (len(cpus) == 1 or not first & second)


def test_idle_workers_use_no_cpu(session: Session) -> None:
    session.allreduce(tensor := session.empty(8), tensor)
    before = session.gather(session.call(time.thread_time))
    time.sleep(0.3)
    assert (session.gather(session.call(time.thread_time)) - before).max() < 0.02


@pytest.mark.parametrize("local", ["thread", "process"])
def test_local_sessions_use_neither_the_network_nor_mpi(local: str) -> None:
    def network_sockets() -> set[str]:
        tables = [Path(f"/proc/self/net/{name}") for name in ("tcp", "tcp6", "udp", "udp6")]
        rows = [row for table in tables if table.exists() for row in table.read_text().splitlines()[1:]]
        held = {os.path.realpath(path).rpartition("/")[2] for path in Path("/proc/self/fd").iterdir()}
        return held & {f"socket:[{row.split()[9]}]" for row in rows}

    before = network_sockets()
    with open_session(local, 2) as session:
        session.barrier()
        assert session.call(network_sockets).value() | network_sockets() <= before
        assert not session.call(lambda: "mpi4py.MPI" in sys.modules).value()


def test_a_worker_s_tensors_are_float32_by_default(session: Session) -> None:
    assert session.call(lambda: current_worker().empty(2)).numpy().dtype == np.float32


@pytest.mark.parametrize("bad", [{"axis": "rows"}, {"axis": 0.0}, {"sizes": 3}, {"sizes": [1.0, 1, 1]}])
def test_a_shard_s_bad_option_is_named(session: Session, tmp_path: Path, bad: dict[str, object]) -> None:
    save_file({"w": np.ones(3)}, tmp_path / "w.safetensors")
    with pytest.raises(WorkerError, match=f"raised InputError: .*{next(iter(bad))}"):
        session.load_shard(tmp_path / "w.safetensors", "w", **bad).value()
