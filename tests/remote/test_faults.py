import os
import signal
import struct
import threading
import time
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

from tensmith import ClosedError, RemoteError, remote
from tensmith.remote import handshake, listener
from tensmith.remote.security import Credentials
from tensmith.remote.wire import encode, text_of
from tests.remote.lab import (
    TOKEN,
    Wiretap,
    eventually,
    folder_of,
    is_dropped,
    is_running,
    python,
    raw,
    recorded,
)
from tests.small_models import X

HEARTBEAT_TIMEOUT = 2.0
GREETING = b"TENSMITH\x01\x00c\x00"


def recording_server(**options):
    events = []
    with remote.Server(
        port=0, token=TOKEN, resources={"power": recorded(events, "power")}, **options
    ) as made:
        made.events = events
        yield made


@pytest.fixture(scope="module")
def server():
    yield from recording_server(time_limit=100)


@pytest.fixture(scope="module")
def hasty():
    """Only tests of silence use it, since a pause of a loaded machine can pass for silence too."""
    yield from recording_server(heartbeat_timeout=HEARTBEAT_TIMEOUT)


@pytest.fixture(autouse=True)
def the_server_survives(server, artifact):
    yield
    with remote.connect(server.address, token=TOKEN) as session:
        assert_array_equal(session.load(artifact).run({"x": X})[0], 2 * X)
    assert server.events == ["+power", "-power"] * (len(server.events) // 2)


def say(session, text):
    with open(f"/proc/{session.pid}/fd/1", "w") as output:
        output.write(text)


def once_busy(session, action, *arguments):
    """Act on another thread when the session's process is at work, and so the client is inside its call."""

    def ticks():
        return sum(map(int, Path(f"/proc/{session.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    def act(idle):
        eventually(lambda: ticks() > idle + 5)
        action(*arguments)

    (thread := threading.Thread(target=act, args=(ticks(),))).start()
    return thread


def test_a_crash_gives_the_signal_and_the_last_output(session, artifact):
    model = session.load(artifact)
    say(session, "chatter\n" * 20_000 + "about to fall over\n")
    once_busy(session, os.kill, session.pid, signal.SIGSEGV)
    with pytest.raises(
        RemoteError, match=r"(?s)killed by SIGSEGV.*last output.*about to fall over"
    ) as caught:
        model.benchmark({"x": X}, seconds=20)
    assert len(str(caught.value)) < 5000 and session.closed
    with pytest.raises(ClosedError, match="SIGSEGV"):
        model.run({"x": X})
    model.close()


def test_the_time_limit_ends_a_call(server, artifact):
    with remote.connect(server.address, token=TOKEN, time_limit=2) as session:
        say(session, "still working")
        with pytest.raises(RemoteError, match=r"(?s)time limit of 2 s.*still working"):
            session.load(artifact).benchmark({"x": X}, seconds=20)
    with remote.connect(server.address, token=TOKEN, time_limit=1000) as session:
        assert session.time_limit == 100


def test_the_time_limit_ends_a_process_that_is_stuck(server):
    with remote.connect(server.address, token=TOKEN, time_limit=2) as session:
        os.kill(session.pid, signal.SIGSTOP)
        with pytest.raises(RemoteError, match="time limit"):
            session.tensor(X)
    assert not is_running(session.pid)


def test_heartbeats_keep_an_idle_session(hasty):
    with remote.connect(hasty.address, token=TOKEN) as session:
        time.sleep(1.2 * HEARTBEAT_TIMEOUT)
        assert_array_equal(session.tensor(X), X)


@pytest.mark.parametrize(("fault", "message"), [("cut", "connection was lost"), ("frozen", "went silent")])
def test_a_lost_connection_raises(hasty, fault, message):
    with Wiretap(hasty.address) as tap, remote.connect(tap.address, token=TOKEN) as session:
        tap.cut() if fault == "cut" else setattr(tap, "frozen", True)
        with pytest.raises(RemoteError, match=message):
            session.tensor(X)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_client_that_is_killed_or_silent_loses_its_lease(hasty, start, number):
    code = """
        import os, signal, sys
        from tensmith import RemoteError, remote
        with remote.connect(sys.argv[1]) as session:
            print(session.pid)
            os.kill(os.getpid(), int(sys.argv[2]))
            try:
                session.tensor([1])
            except RemoteError as error:
                print(error)
    """
    client = start(python(code, hasty.address, int(number)), env=os.environ | {"TENSMITH_TOKEN": TOKEN})
    pid = int(client.stdout.readline())
    eventually(lambda: hasty.events[-1] == "-power")
    assert not is_running(pid)
    if number == signal.SIGSTOP:
        client.send_signal(signal.SIGCONT)
        assert "went silent for 2 s" in client.stdout.readline()
    remote.connect(hasty.address, token=TOKEN).close()


def test_an_interrupted_call_ends_the_session(session, artifact):
    model = session.load(artifact)
    with pytest.raises(KeyboardInterrupt):
        once_busy(session, signal.pthread_kill, threading.get_ident(), signal.SIGINT)
        model.benchmark({"x": X}, seconds=20)
    with pytest.raises(ClosedError, match="interrupted"):
        model.run({"x": X})


def test_closing_wakes_another_threads_call(session, artifact):
    model = session.load(artifact)
    closer = once_busy(session, session.close)
    with pytest.raises(ClosedError):
        model.benchmark({"x": X}, seconds=20)
    closer.join()


def test_a_killed_launcher_is_replaced(session):
    launcher = int(Path(f"/proc/{session.pid}/stat").read_text().rpartition(")")[2].split()[1])
    os.kill(launcher, signal.SIGKILL)
    eventually(lambda: session.closed and not is_running(session.pid))
    with pytest.raises(RemoteError, match="launcher was killed by SIGKILL"):
        session.tensor(X)


def test_closing_a_server_ends_its_session(tmp_path):
    events = []
    server = remote.Server(
        port=0, token=TOKEN, folder=tmp_path, resources={"power": recorded(events, "power")}
    )
    with server, remote.connect(server.address, token=TOKEN) as session:
        server.close()
        assert events == ["+power", "-power"] and not os.listdir(tmp_path) and not is_running(session.pid)
        with pytest.raises(RemoteError, match="the server is shutting down"):
            session.tensor(X)


def test_a_killed_server_leaves_nothing_behind(tmp_path, start):
    code = """
        import signal, sys
        from tensmith import remote
        server = remote.Server(port=0, folder=sys.argv[1])
        print(server.address)
        signal.pause()
    """
    process = start(python(code, tmp_path), env=os.environ | {"TENSMITH_TOKEN": TOKEN})
    with remote.connect(process.stdout.readline().strip(), token=TOKEN) as session:
        assert folder_of(session).is_relative_to(tmp_path)
        assert TOKEN.encode() not in Path(f"/proc/{session.pid}/environ").read_bytes()
        process.kill()
        eventually(lambda: not is_running(session.pid) and not os.listdir(tmp_path))
        with pytest.raises(RemoteError, match="connection was lost"):
            session.tensor(X)


@pytest.mark.parametrize(
    "nonsense",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        GREETING + struct.pack("<IQ", 2000, 0),
        GREETING + struct.pack("<IQ", 2, 1 << 62),
        GREETING + struct.pack("<IQ", 2, 0) + b"[]",
        GREETING + encode(text_of(op="open", client="me", timeout=0.0, time_limit=1.0))[0],
    ],
)
def test_a_strangers_bad_message_is_dropped_at_once(server, nonsense):
    events, started = len(server.events), time.monotonic()
    with raw(server.address) as connection:
        connection.sendall(nonsense)
        assert is_dropped(connection)
    assert time.monotonic() - started < handshake.HANDSHAKE_SECONDS / 2 and len(server.events) == events


def test_a_stranger_cannot_stay_by_trickling_bytes(server, monkeypatch):
    monkeypatch.setattr(handshake, "HANDSHAKE_SECONDS", 0.2)
    with raw(server.address) as connection, pytest.raises(ConnectionError):
        connection.sendall(GREETING + struct.pack("<IQ", 1000, 0))
        for _ in range(500):
            connection.sendall(b" ")
            time.sleep(0.02)
    monkeypatch.undo()


def test_stalled_strangers_do_not_block_a_client(server, monkeypatch):
    monkeypatch.setattr(listener, "MAX_STRANGERS", 4)
    strangers = [raw(server.address) for _ in range(8)]
    started = time.monotonic()
    remote.connect(server.address, token=TOKEN).close()
    assert is_dropped(strangers[0]) and time.monotonic() - started < handshake.HANDSHAKE_SECONDS / 2
    for stranger in strangers:
        stranger.close()


@pytest.mark.parametrize(
    "fields",
    [
        {"op": "dance"},
        {"op": "open", "client": "me\x1b[2J", "timeout": 0.0, "time_limit": 1.0},
        {"op": "open", "client": "me", "timeout": float("nan"), "time_limit": 1.0},
        {"op": "attach", "secret": "a guess"},
    ],
)
def test_a_bad_request_is_refused_and_the_holder_is_undisturbed(server, session, fields):
    channel, _ = handshake.dial(server.address, "server", Credentials(TOKEN, None, False))
    channel.send(**fields)
    assert channel.receive()[0]["op"] == "error" and is_dropped(channel.socket)
    channel.close()
    assert_array_equal(session.tensor(X), X)


@pytest.mark.parametrize(
    ("nonsense", "message"),
    [
        (struct.pack("<IQ", 10, 1 << 50), "over the limit of 4,294,967,296"),
        (struct.pack("<IQ", 3, 0) + b"{{{", "not JSON"),
        (encode(text_of(op="dance"))[0], "no operation 'dance'"),
        (encode(text_of(op="store"))[0], "must carry one array"),
        (struct.pack("<IQ", 10, 0) + b"{", "stalled"),
    ],
)
def test_a_holders_bad_message_ends_its_session(hasty, nonsense, message):
    with remote.connect(hasty.address, token=TOKEN) as session:
        with pytest.raises(RemoteError, match=message):
            session._connection.exchange([nonsense])
        assert session.closed
    remote.connect(hasty.address, token=TOKEN).close()


def test_a_slow_start_is_no_part_of_the_time_limit():
    with remote.Server(port=0, token=TOKEN, time_limit=1.5) as slow:
        slow._launcher._process.send_signal(signal.SIGSTOP)
        threading.Timer(2, slow._launcher._process.send_signal, [signal.SIGCONT]).start()
        session = remote.connect(slow.address, token=TOKEN)
        with session, pytest.raises(RemoteError, match=r"time limit of 1\.5 s"):
            eventually(lambda: session.tensor(X).close())
