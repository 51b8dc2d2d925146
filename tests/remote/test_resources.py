"""Acquiring and releasing."""

import json
import os
import signal
import socket
from contextlib import nullcontext
from dataclasses import asdict

import numpy as np
import pytest

import tensmith
from tensmith import InputError, RemoteError, remote
from tensmith.base.host import host_target
from tensmith.remote import session_process
from tensmith.remote.buffers import MAX_IDLE_BYTES, BufferPool
from tensmith.remote.scratchpad import ALIGNMENT, Scratchpad
from tensmith.remote.served import DeviceSettings
from tensmith.remote.served_cpu import ServedCpu
from tests.remote.lab import TOKEN, recorded


@pytest.fixture(scope="module")
def lab():
    """A device whose three resources a test may make fail."""
    events, failing = [], {}
    with (
        remote.Tracker(port=0, token=TOKEN) as tracker,
        remote.Server(port=0, token=TOKEN, tracker=tracker.address, key="board") as server,
    ):
        for name in "abc":
            server.register_resource(name, lambda name=name: recorded(events, name, failing.get(name))())

        def borrow(**failures):
            events.clear(), failing.clear(), failing.update(failures)
            return remote.request(tracker.address, "board", token=TOKEN, timeout=0)

        yield borrow, events


def test_resources_are_released_in_reverse_order(lab):
    borrow, events = lab
    with borrow():
        assert events == ["+a", "+b", "+c"]
    assert events == ["+a", "+b", "+c", "-c", "-b", "-a"]


def test_a_failure_to_acquire_gives_back_what_was_taken(lab):
    borrow, events = lab
    with pytest.raises(RemoteError, match="cannot acquire the resource 'c': OSError: c is unplugged"):
        borrow(c="acquire")
    assert events == ["+a", "+b", "-b", "-a"] and "sessions" not in tensmith.live_resources()
    borrow().close()


def test_a_failure_to_release_is_logged_and_masks_nothing(lab, caplog):
    borrow, events = lab
    with pytest.raises(KeyError, match="the user's own"), borrow(b="release") as session:
        raise KeyError("the user's own")
    assert events[3:] == ["-c", "-b", "-a"] and session.closed
    assert caplog.text.count("releasing the resource 'b' failed: OSError: b is stuck") == 2  # at both ends
    borrow().close()


def test_a_crash_releases_the_resources(lab):
    borrow, events = lab
    with borrow() as session:
        os.kill(session.pid, signal.SIGKILL)
        with pytest.raises(RemoteError, match="SIGKILL"):
            session.tensor([1])
        assert events[3:] == ["-c", "-b", "-a"]
        borrow().close()


def test_a_scratchpad_that_cannot_be_had_is_reported():
    events = []
    options = {"scratchpad_bytes": 1 << 60, "resources": {"power": recorded(events, "power")}}
    with remote.Server(port=0, token=TOKEN, **options) as server:
        with pytest.raises(RemoteError, match="cannot acquire the scratchpad"):
            remote.connect(server.address, token=TOKEN)
        with pytest.raises(InputError, match="already registered"):
            server.register_resource("power", nullcontext)
        with pytest.raises(InputError, match="must be a function"):
            server.register_resource("clock", nullcontext())
    assert events == ["+power", "-power"]


def test_the_devices_own_resources_follow_the_same_rules(tmp_path, monkeypatch):
    events = []
    failures = {"a": None, "b": "release", "c": "acquire"}
    steps = [(name, recorded(events, name, fail)) for name, fail in failures.items()]
    monkeypatch.setattr(ServedCpu, "resources", lambda self: steps)
    monkeypatch.setattr(session_process.signal, "signal", lambda *_: None)
    monkeypatch.setattr(session_process.faulthandler, "enable", lambda: None)
    monkeypatch.chdir(tmp_path)
    device = asdict(DeviceSettings(host_target(), None, None, 0))
    with socket.socket() as unused, open(tmp_path / "report", "wb") as report:
        config = {"folder": tmp_path, "stall_seconds": 1, "device": device}
        session_process.run_session(config, unused, report.fileno())
    assert events == ["+a", "+b", "-b", "-a"]
    assert json.loads((tmp_path / "report").read_text()) == {
        "reason": "cannot acquire c: OSError: c is unplugged",
        "failures": ["releasing b failed: OSError: b is stuck"],
    }


def test_scratchpad_blocks_never_overlap():
    random, scratchpad, blocks, refused = np.random.default_rng(0), Scratchpad(5000), {}, 0
    for size in random.integers(0, 1500, 500).tolist():
        try:
            blocks[scratchpad.reserve(size, "it")] = size
        except InputError:
            refused += 1
            scratchpad.free(offset := list(blocks)[random.integers(len(blocks))])
            del blocks[offset]
        starts = sorted(blocks)
        assert all(a % ALIGNMENT == 0 and a + blocks[a] <= b for a, b in zip(starts, [*starts[1:], 5000]))
    assert 100 < refused < 400


def test_the_buffer_pool_reuses_blocks_within_a_bound():
    pool = BufferPool()
    small, huge = pool.take(1000), pool.take(MAX_IDLE_BYTES + 1)
    pool.give_back(huge), pool.give_back(small)
    assert pool.take(MAX_IDLE_BYTES) is not huge and pool.take(5000) is not small
    assert pool.take(900) is small and pool.take(900) is not small
