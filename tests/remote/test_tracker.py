import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import tensmith
from tensmith import InputError, RemoteError, remote
from tensmith.remote.arguments import split_address
from tensmith.remote.handshake import dial
from tensmith.remote.security import Credentials
from tests.remote.lab import TOKEN, eventually, is_running, python, recorded


@pytest.fixture(scope="module")
def tracker():
    with (
        remote.Tracker(port=0, token=TOKEN) as made,
        remote.Server(port=0, token=TOKEN, tracker=made.address, key="board") as made.server,
    ):
        yield made


def borrow(tracker, key="board", **options):
    return remote.request(tracker.address, key, token=TOKEN, **options)


def pretend_server(tracker, key, address):
    """Registers, and then says nothing."""
    channel, _ = dial(tracker.address, "tracker", Credentials(TOKEN, None, False))
    channel.send(op="register", identity=key, key=key, address=address, target="none")
    channel.send(op="state", serial=1, holder=None, held_seconds=0.0)
    assert channel.receive()[0]["op"] == "noted"
    return channel.socket


def test_requests_are_served_by_priority_and_then_arrival(tracker):
    served = []

    def visit(name, priority):
        with borrow(tracker, name=name, priority=priority):
            served.append(name)

    with ThreadPoolExecutor(5) as pool, borrow(tracker, name="holder"):
        for count, (name, priority) in enumerate(zip("abcde", [0, 5, -1, 5, 0]), 1):
            pool.submit(visit, name, priority)
            eventually(lambda count=count: len(tracker.status()["queue"]) == count)
        status = remote.status(tracker.address, token=TOKEN)
    [device] = status["devices"]
    assert (device["key"], device["address"], device["holder"]) == ("board", tracker.server.address, "holder")
    assert served == [each["client"] for each in status["queue"]] == list("bdaec")
    assert tracker.status()["devices"][0]["holder"] is None


def test_a_request_times_out_and_names_the_holder(tracker):
    with (
        remote.connect(tracker.server.address, token=TOKEN, name="Ada"),
        pytest.raises(RemoteError, match=r"timed out after .* key 'board': .* is held by Ada"),
    ):
        borrow(tracker, timeout=0.1)
    borrow(tracker, timeout=0).close()
    eventually(lambda: not tracker.status()["queue"])


def test_an_unknown_key_or_a_wrong_token_says_so(tracker):
    with pytest.raises(RemoteError, match="unknown key 'bored'; the tracker's keys are 'board'"):
        borrow(tracker, "bored", timeout=1000)
    with pytest.raises(RemoteError, match="the token is wrong"):
        remote.request(tracker.address, "board", token="another")
    with pytest.raises(RemoteError, match="the token is wrong"):
        remote.Server(port=0, token="another", tracker=tracker.address, key="board")


@pytest.mark.parametrize("bad", [{"timeout": -1}, {"time_limit": 0}, {"priority": "high"}, {"name": "a\nb"}])
def test_bad_arguments_are_refused(tracker, bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        borrow(tracker, **bad)


def test_an_unreachable_server_is_passed_over_and_a_silent_one_is_dropped():
    with remote.Tracker(port=0, token=TOKEN, heartbeat_timeout=3) as tracker, socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pretend_server(tracker, "ghost", f"127.0.0.1:{reserved.getsockname()[1]}"):
            with pytest.raises(RemoteError, match=r"no device with the key 'ghost' can be reached.*refused"):
                borrow(tracker, "ghost")
            eventually(lambda: not tracker.status()["devices"])
        with pytest.raises(RemoteError, match="none is registered now"):
            borrow(tracker, "ghost", timeout=0)


def test_servers_sessions_and_queues_outlast_a_restart_of_the_tracker():
    with ExitStack() as stack:
        first = stack.enter_context(remote.Tracker(port=0, token=TOKEN))
        stack.enter_context(remote.Server(port=0, token=TOKEN, tracker=first.address, key="board"))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        session = stack.enter_context(borrow(first, name="early"))
        waiting = pool.submit(borrow, first)
        eventually(lambda: first.status()["queue"])
        first.close()
        second = stack.enter_context(remote.Tracker(port=split_address(first.address)[1], token=TOKEN))
        eventually(lambda: all(second.status().values()))
        assert second.status()["devices"][0]["holder"] == "early" and session.tensor([7]).numpy() == 7
        session.close()
        waiting.result().close()


CROWD = """
    import json, os, random, signal, sys, time
    import numpy as np
    from tensmith import remote

    def client(number, fatal_moment):
        if fatal_moment == "any":
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.001, 1))  # its default action kills
        for visit in range(2):
            with remote.request(sys.argv[1], "board", priority=number % 3, name=str(number)) as session:
                entered, x = time.monotonic(), np.full((2, 3), number, np.float32)
                model = session.load(sys.argv[2])
                assert (model.run({"x": x})[0] == 2 * x).all()
                record = [number, session.address, session.pid, entered, time.monotonic()]
                os.write(1, (json.dumps(record) + "\\n").encode())
                if fatal_moment == "holding":
                    os.kill(os.getpid(), signal.SIGKILL)
                if fatal_moment == "calling":
                    signal.setitimer(signal.ITIMER_REAL, 0.02)
                    model.benchmark({"x": x}, seconds=30)
        if fatal_moment:
            signal.pause()

    chance, children = random.Random(0), []
    moments = chance.sample(["any"] * 4 + ["holding", "calling"] * 2 + [None] * 12, 20)
    for number, moment in enumerate(moments):
        chance.seed(number)
        if not (pid := os.fork()):
            client(number, moment)
            os._exit(0)
        children.append(pid)
    print(json.dumps([moments, [os.waitpid(pid, 0)[1] for pid in children]]))
"""


def footprint():
    children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
    threads = sum(each.name.startswith("tensmith") for each in threading.enumerate())
    return len(os.listdir("/proc/self/fd")), threads, set(" ".join(children).split())


def test_twenty_clients_share_two_devices_while_some_are_killed(artifact, tmp_path, start):
    before, resources, events = footprint(), tensmith.live_resources(), [[], []]
    with ExitStack() as stack:
        tracker = stack.enter_context(remote.Tracker(port=0, token=TOKEN))
        options = {"port": 0, "token": TOKEN, "tracker": tracker.address, "key": "board", "folder": tmp_path}
        servers = [
            stack.enter_context(remote.Server(**options, resources={"power": recorded(log, "power")}))
            for log in events
        ]
        crowd = start(python(CROWD, tracker.address, artifact), env=os.environ | {"TENSMITH_TOKEN": TOKEN})
        *visits, (moments, statuses) = map(json.loads, crowd.communicate(timeout=100)[0].splitlines())
        eventually(lambda: not any(each["holder"] for each in tracker.status()["devices"]))
        assert not tracker.status()["queue"] and not list(tmp_path.glob("*/session-*"))
        assert not any(is_running(pid) for _, _, pid, _, _ in visits)
    for number, (moment, status) in enumerate(zip(moments, statuses)):
        assert status in ((signal.SIGALRM, signal.SIGKILL) if moment else (0,))
        assert moment or sum(visit[0] == number for visit in visits) == 2
    for server, log in zip(servers, events):
        times = [time for span in sorted(v[3:] for v in visits if v[1] == server.address) for time in span]
        assert times and times == sorted(times)
        assert log == ["+power", "-power"] * (len(log) // 2)
    assert not os.listdir(tmp_path) and tensmith.live_resources() == resources
    eventually(lambda: all(now <= then for now, then in zip(footprint(), before)))
