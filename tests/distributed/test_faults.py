"""Exceptions, mismatches and deaths reach the controller, and never hang it."""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith import TensmithError, WorkerError
from tensmith.distributed import Group, Session, Worker, current_worker
from tests.distributed.kinds import PROCESS_KINDS, open_session, running, soon


def assert_usable(session: Group) -> None:
    tensor = session.scatter(np.arange(session.num_workers, dtype=np.float32))
    session.allreduce(tensor, tensor)
    assert set(session.gather(tensor)) == {sum(range(session.num_workers))}


@pytest.mark.parametrize("culprit", [0, 2])
def test_an_exception_arrives_with_its_rank_and_frees_waiting_peers(session: Session, culprit: int) -> None:
    def faulty_step() -> None:
        if (worker := current_worker()).rank == culprit:
            time.sleep(0.05)
            raise ValueError("bad batch")
        worker.allreduce(np.ones(500_000, np.float32), np.empty(500_000, np.float32))

    kept = session.broadcast(np.float32([7]))
    session.call(faulty_step)
    with pytest.raises(WorkerError, match=f"worker {culprit} raised ValueError: bad batch") as caught:
        session.sync()
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.rank == culprit
    assert __file__ in error.traceback and "in faulty_step" in error.traceback
    assert error.traceback in str(error)
    assert_usable(session)
    assert kept.numpy(culprit) == 7


def test_an_exception_is_reported_while_another_worker_is_busy(session: Session, tmp_path: Path) -> None:
    def step(path: Path) -> None:
        assert current_worker().rank != 1
        while not path.exists():
            time.sleep(0.005)

    result = session.call(step, tmp_path / "go")
    with pytest.raises(WorkerError, match="worker 1 raised AssertionError"):
        result.value(worker=0)
    (tmp_path / "go").touch()
    assert_usable(session)


def test_a_failed_worker_skips_calls_until_the_error_is_raised(session: Session) -> None:
    log = session.call(list)
    failed = session.call(lambda: 1 / current_worker().rank)
    session.call(list.append, log, "after")
    tensor = session.broadcast(np.float32([1]))
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        session.sync()
    assert (log.value(0), tensor.numpy(0)) == ([], 1)
    with pytest.raises(WorkerError, match="has no value"):
        failed.value(0)


def test_odd_failures_are_ordinary_errors(session: Session) -> None:
    class Unprintable(Exception):
        def __str__(self) -> str:
            raise RuntimeError

    def throw() -> None:
        raise Unprintable(threading.Lock())

    for command, message in [
        (lambda: session.call(sys.exit, 3).value(), "SystemExit: 3"),
        (lambda: session.call(throw).value(), "Unprintable"),
        (lambda: session.call(lambda: threading.Lock()).value(), "cannot pickle"),
        (lambda: session.call(dict).numpy(), "not an array"),
        (lambda: session.call(dict).run({}).value(), "not a model"),
        (lambda: session.get_global_func("math.pi").value(), "cannot be called"),
        (lambda: session.get_global_func("math.absent").value(), "no attribute 'absent'"),
        (lambda: session.import_module("no_such_module") or session.sync(), "No module named"),
        (lambda: session.empty(1 << 50).value(), "does not fit"),
        (lambda: session.copy_to_worker([1], session.empty(2)) or session.sync(), "into one of shape"),
        (lambda: session.allgather(session.empty(2), session.empty(5)) or session.sync(), "not 5"),
    ]:
        with pytest.raises(WorkerError, match=message):
            command()
    assert_usable(session)


def floats(count: int = 4, dtype: type = np.float32) -> np.ndarray:
    return np.ones(count, dtype)


Step = Callable[[Worker], object]
MISMATCHES: dict[str, Step] = {  # what worker 1 does while the others allreduce four floats
    "kind": lambda worker: worker.broadcast(floats(), floats()),
    "size": lambda worker: worker.allreduce(floats(5), floats(5)),
    "large": lambda worker: worker.allreduce(floats(1 << 20), floats(1 << 20)),
    "empty": lambda worker: worker.allreduce(floats(0), floats(0)),
    "dtype": lambda worker: worker.allreduce(floats(4, np.int32), floats(4, np.int32)),
    "op": lambda worker: worker.allreduce(floats(), floats(), "max"),
    "barrier": lambda worker: worker.barrier(),
    "receive": lambda worker: worker.receive(floats(), 0),
    "absent": lambda worker: None,
}


@pytest.mark.parametrize("difference", MISMATCHES)
def test_mismatched_collectives_raise_and_write_nothing(session: Session, difference: str) -> None:
    def step(odd_one_out: Step, result: np.ndarray) -> None:
        worker = current_worker()
        odd_one_out(worker) if worker.rank == 1 else worker.allreduce(floats(), result)

    result = session.broadcast(np.zeros(4, np.float32))
    with pytest.raises(WorkerError, match="mismatched collectives"):
        session.call(step, MISMATCHES[difference], result).value()
    assert not session.gather(result).any()
    assert_usable(session)


def test_receives_that_nothing_fits_raise(session: Session) -> None:
    def wait_for_the_next() -> None:
        (worker := current_worker()).receive(floats(), (worker.rank + 1) % worker.size)

    with pytest.raises(WorkerError, match="mismatched collectives"):
        session.call(wait_for_the_next).value()
    session.send(session.empty(4), source=0, destination=2)
    session.receive(session.empty(5), source=0, destination=2)
    with pytest.raises(WorkerError, match="mismatched collectives"):
        session.sync()
    session.receive(session.empty(4), source=0, destination=2)
    with pytest.raises(WorkerError, match="mismatched collectives"):
        session.sync()
    assert_usable(session)


def test_faults_in_a_group_do_not_hang_the_session(session: Session) -> None:
    pair, _ = session.split([[0, 2], [1]])
    pair.call(lambda: current_worker().rank or current_worker().barrier())
    session.barrier()
    with pytest.raises(WorkerError, match="mismatched collectives"):
        session.sync()
    pair.call(lambda: 1 / (current_worker().rank - 1))
    with pytest.raises(WorkerError, match="ZeroDivisionError") as caught:
        pair.sync()
    assert caught.value.rank == 2
    assert_usable(pair)
    assert_usable(session)


def test_ctrl_c_during_a_wait_leaves_the_session_usable(session: Session, tmp_path: Path) -> None:
    def slow(path: Path) -> str:
        while not path.exists():
            time.sleep(0.005)
        return "finished"

    result, previous = (
        session.call(slow, tmp_path / "go"),
        signal.signal(signal.SIGALRM, signal.default_int_handler),
    )
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            session.empty(1).numpy()
    finally:
        signal.signal(signal.SIGALRM, previous)
        (tmp_path / "go").touch()
    assert result.value(1) == "finished"


def test_ctrl_c_at_any_moment_leaves_the_session_usable(session: Session) -> None:
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 5e-4, 500):
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    assert session.call(int, 7).value() == 7
                time.sleep(0.01)  # for a signal that is on its way
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert_usable(session)


@pytest.mark.parametrize("launcher", PROCESS_KINDS)
@pytest.mark.parametrize("busy", [False, True])
def test_a_killed_worker_raises_within_five_seconds(launcher: str, busy: bool) -> None:
    before = tensmith.live_resources()
    with open_session(launcher, 3) as session:
        pids = session.worker_pids
        if busy:
            session.call(lambda: time.sleep(60) if current_worker().rank == 1 else current_worker().barrier())
        started = time.monotonic()
        os.kill(pids[1], signal.SIGKILL)
        for _ in range(2):  # and at every later use
            with pytest.raises(WorkerError, match="worker 1 was killed") as caught:
                session.sync()
        assert time.monotonic() - started < 5
        assert caught.value.rank == 1 and session.closed
        assert soon(lambda: not any(map(running, pids)))
        assert tensmith.live_resources() == before


def test_a_worker_s_death_is_seen_though_its_forked_child_lives() -> None:
    def fork_and_exit() -> None:
        if os.fork():
            os._exit(7)
        time.sleep(60)

    with open_session("process", 1) as session, pytest.raises(WorkerError, match="exited with status 7"):
        session.call(fork_and_exit).value()


def test_a_worker_that_cannot_start_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    before = tensmith.live_resources()
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(WorkerError, match="exited with status 1"):
        open_session("process", 2)
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(TensmithError, match="cannot start 2 workers"):
        open_session("process", 2)
    assert tensmith.live_resources() == before
