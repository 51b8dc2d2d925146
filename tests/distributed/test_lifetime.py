"""However a session ends, nothing of it is left."""

import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith import ClosedError, WorkerError
from tensmith.distributed import current_worker
from tests.distributed.kinds import (
    PROCESS_KINDS,
    constructor,
    descendants,
    named_shared_memory,
    open_session,
    running,
    soon,
)
from tests.small_models import X, run_python, scaler

PRELUDE = "import os, sys, time, numpy as np, tensmith, tensmith.distributed as td\n"


def footprint() -> tuple[object, ...]:
    maps = [line.split()[-2:] for line in Path("/proc/self/maps").read_text().splitlines()]
    shared = [names for names in maps if "/memfd:" in names[0] or "/dev/shm" in " ".join(names)]
    files, threads = sorted(os.listdir("/proc/self/fd")), threading.active_count()
    return descendants(os.getpid()), files, threads, shared, tensmith.live_resources()


@contextmanager
def nothing_left() -> Iterator[None]:
    gc.collect()
    gc.disable()
    try:
        before = footprint()
        yield
        assert footprint() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("launcher", "cycles"),
    [
        ("thread", 50),
        ("process", 3),
        *(pytest.param(name, 50, marks=pytest.mark.distributed) for name in ("process", "mpi")),
    ],
)
def test_cycles_leave_nothing_behind_without_the_garbage_collector(launcher: str, cycles: int) -> None:
    kept, pids = [], set()
    with nothing_left():
        for _ in range(cycles):
            with open_session(launcher, 2) as session:
                tensor = session.scatter(np.ones((2, 1000), np.float32))
                session.allreduce(tensor, tensor)
                assert tensor.numpy(1)[0] == 2
                pids |= set(session.worker_pids) - {os.getpid()}
                assert not named_shared_memory(session.worker_pids)
            kept.append((session, tensor))
    assert not any(map(running, pids))


def test_shutdown_finishes_queued_work_however_long_and_is_final(kind: str, tmp_path: Path) -> None:
    tensmith.compile(scaler()).close()
    with nothing_left():
        session = open_session(kind, 2)
        model = session.compile(scaler())
        session.sync()
        for _ in range(12):  # longer in all than the timeout
            session.call(time.sleep, 0.2)
        session.call(lambda y: np.save(tmp_path / str(current_worker().rank), y), model.run({"x": X})[0])
        session.shutdown(timeout=2)
    for rank in range(2):
        np.testing.assert_array_equal(np.load(tmp_path / f"{rank}.npy"), 2 * X)
    session.shutdown()
    model.free()
    for use in (session.sync, session.barrier, session.__enter__, lambda: session.compile("absent.onnx")):
        with pytest.raises(ClosedError, match="has been shut down"):
            use()


def test_shutdown_ends_a_stuck_worker_and_names_it(kind: str) -> None:
    def loop_on_worker_1() -> None:
        while current_worker().rank == 1:
            time.sleep(0.01)
        current_worker().barrier()

    with nothing_left():
        session = open_session(kind, 3, shutdown_timeout=1)
        session.sync()
        session.call(loop_on_worker_1)
        started = time.monotonic()
        with pytest.raises(WorkerError, match="ended worker 1, stuck in a command for 1 seconds"):
            session.shutdown()
        assert time.monotonic() - started < 30
    assert kind == "thread" or not any(map(running, session.worker_pids))
    session.shutdown()


def test_shutdown_raises_a_failure_that_nothing_waited_for(kind: str) -> None:
    with nothing_left(), pytest.raises(WorkerError, match="worker 0 raised ZeroDivisionError"):  # noqa: SIM117
        with open_session(kind, 2) as session:
            session.call(lambda: 1 / current_worker().rank)
            session.allreduce(tensor := session.empty(1 << 18), tensor)


def test_with_keeps_the_program_s_own_exception() -> None:
    with pytest.raises(KeyError) as caught, open_session("thread", 1) as session:
        session.call(lambda: 1 / 0)
        raise KeyError
    assert "ZeroDivisionError" in caught.value.__notes__[0]


def test_ctrl_c_leaves_with_without_waiting_for_the_queue() -> None:
    with nothing_left(), pytest.raises(KeyboardInterrupt), open_session("process", 2) as session:
        session.call(time.sleep, 60)
        started = time.monotonic()
        raise KeyboardInterrupt
    assert time.monotonic() - started < 30


def test_a_dropped_session_is_ended_with_a_warning() -> None:
    with nothing_left(), pytest.warns(ResourceWarning, match="a session was never closed"):
        open_session("process", 1).barrier()


def test_a_session_outlives_the_thread_that_opened_it() -> None:
    opened = []
    thread = threading.Thread(target=lambda: opened.append(open_session("process", 1)))
    thread.start()
    thread.join()
    with opened[0] as session:
        assert session.call(os.getpid).value() == session.worker_pids[0]


@pytest.mark.parametrize("launcher", PROCESS_KINDS)
def test_workers_die_with_a_killed_controller(launcher: str, tmp_path: Path) -> None:
    code = f"""
        import ctypes, pathlib, subprocess
        session = {constructor(launcher, 2)}
        session.call(lambda: subprocess.Popen(["sleep", "60"]))
        session.allreduce(tensor := session.empty(1 << 20), tensor)
        session.sync()
        if (child := os.fork()) == 0:  # which inherits the controller's sockets
            time.sleep(60)
            os._exit(0)
        def hold_the_gil():
            pathlib.Path({str(tmp_path)!r}, str(os.getpid())).touch()
            ctypes.PyDLL(None).sleep(60)
        session.call(hold_the_gil)
        print(child, flush=True)
        session.sync()
    """
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as controller:
        try:
            child = int(controller.stdout.readline())
            assert soon(lambda: len(os.listdir(tmp_path)) == 2)
            family = [pid for pid in descendants(controller.pid) if pid != child]
            assert len(family) >= 4 and not named_shared_memory(family)
        finally:
            controller.kill()
    try:
        assert soon(lambda: not any(map(running, family)))
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_script_needs_no_main_guard_and_no_shutdown(kind: str, tmp_path: Path) -> None:
    code = f"""
        print("the script ran", flush=True)
        scale = 3
        def step(x):
            return scale * x
        session = {constructor(kind, 2)}
        if (child := os.fork()) == 0:
            sys.exit()  # whose exit handlers must leave the session alone
        os.waitpid(child, 0)
        print(session.call(step, session.scatter([1, 2])).value(1), flush=True)
        session.call(lambda: time.sleep(0.2) or td.current_worker().rank or print("the queue was finished"))
    """
    (script := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(code))
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "the script ran\n6\nthe queue was finished\n")
    assert "Traceback" not in result.stderr


def test_functions_and_classes_of_a_notebook_reach_the_workers() -> None:
    """As in a notebook, there is no file that holds the code, and `__main__` is rewritten as it goes."""
    code = """
        class Counter:
            def __init__(self, start): self.count = start
        with td.ProcessSession(2) as session:
            counter = session.call(Counter, 5)
            for body in ("counter.count + 1", "counter.count * 2"):
                exec(f"def cell(counter): return {body}")
                print(session.call(cell, counter).value(1))
            print(isinstance(counter.value(), Counter))
    """
    assert run_python(PRELUDE + textwrap.dedent(code)).split() == ["6", "10", "True"]


@pytest.mark.parametrize(
    ("launcher", "size", "expected"),
    [
        ("process", "4k", "2.0"),
        pytest.param("mpi", "3m", "2.0", marks=pytest.mark.distributed),
        pytest.param("mpi", "64k", "/dev/shm has only 64 KiB free", marks=pytest.mark.distributed),
    ],
)
def test_a_tiny_dev_shm_works_or_is_named(launcher: str, size: str, expected: str) -> None:
    code = f"""
        try:
            with {constructor(launcher, 2)} as session:
                tensor = session.scatter(np.ones((2, 1 << 22), np.float32))
                session.allreduce(tensor, tensor)
                print(tensor.numpy(1).min())
        except tensmith.WorkerError as error:
            print(error)
        print(os.listdir("/dev/shm"))
    """
    small = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"', "-"]
    if subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("this system does not allow a private /dev/shm")
    command = [*small, sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert expected in output and output.endswith("[]\n")
