import logging
import socket
import threading

import numpy as np
import pytest
import trustme
from numpy.testing import assert_array_equal

from tensmith import InputError, RemoteError, remote
from tensmith.remote import arguments, handshake
from tensmith.remote.wire import CONTROL_LIMITS, Channel
from tests.remote.lab import TOKEN, Wiretap, is_dropped, raw
from tests.small_models import X


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "authority.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "board.pem")
    return remote.Tls(certificate=folder / "board.pem", authority=folder / "authority.pem")


@pytest.fixture
def off_loopback(monkeypatch):
    """Takes loopback for a real network, so that no test has to listen on one."""
    monkeypatch.setattr(arguments, "is_loopback", lambda host: False)


@pytest.fixture
def impostor():
    """Starts a listener that plays one part, and gives its address."""
    threads = []
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def play(part):
            with listener.accept()[0] as connection:
                part(Channel(connection, CONTROL_LIMITS))
                is_dropped(connection)

        def start(part):
            threads.append(threading.Thread(target=play, args=(part,)))
            threads[-1].start()
            return f"127.0.0.1:{listener.getsockname()[1]}"

        yield start
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("token", [None, "", " \n"])
def test_a_token_is_always_needed(token):
    for kind in (remote.Server, remote.Tracker):
        with pytest.raises(InputError, match="a token is needed"):
            kind(port=0, token=token)


def test_the_token_comes_from_a_file_or_the_environment(server, tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text(TOKEN + "\n")
    remote.connect(server.address, token=file).close()
    for variable, value in [("TENSMITH_TOKEN", TOKEN), ("TENSMITH_TOKEN_FILE", str(file))]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            remote.connect(server.address).close()
    with pytest.raises(InputError, match="cannot read the token file"):
        remote.connect(server.address, token=tmp_path / "absent")


def test_a_wrong_token_says_so_and_no_token_is_sent_or_logged(server, caplog):
    caplog.set_level(logging.DEBUG)
    with Wiretap(server.address) as tap:
        with pytest.raises(RemoteError, match="the token is wrong"):
            remote.connect(tap.address, token="a near miss")
        with remote.connect(tap.address, token=TOKEN) as session:
            session.tensor(X)
    assert b"challenge" in tap.heard and "its token is wrong" in caplog.text
    for token in (TOKEN, "a near miss"):
        assert token.encode() not in tap.heard and token not in caplog.text


def test_a_recorded_proof_cannot_be_replayed(server):
    with Wiretap(server.address) as tap:
        remote.connect(tap.address, token=TOKEN).close()
    start = tap.heard.index(b'{"op":"answer"')
    with raw(server.address) as connection:
        connection.sendall(
            b"TENSMITH\x01\x00c\x00" + tap.heard[start - 12 : tap.heard.index(b"}", start) + 1]
        )
        assert b"the token is wrong" in connection.makefile("rb").read()


def test_a_server_must_prove_the_token_too(impostor):
    def reflect(channel):
        channel.socket.sendall(b"TENSMITH\x01\x00s\x00")
        channel.read(12)
        channel.send(op="challenge", nonce="0")
        channel.send(op="welcome", proof=channel.receive()[0]["proof"], heartbeat_timeout=1.0)

    with pytest.raises(RemoteError, match="could not prove that it has the token"):
        remote.connect(impostor(reflect), token=TOKEN)


@pytest.mark.parametrize(
    ("greeting", "message"),
    [
        (b"TENSMITH\x07\x00s\x00", f"protocol version 7, and this release speaks {handshake.VERSION}"),
        (b"TENSMITH\x01\x00t\x00", "it is a tracker, not a server"),
        (b"SSH-2.0-OpenSSH\r\n", "does not speak Tensmith's protocol"),
    ],
)
def test_another_version_or_service_says_so(impostor, greeting, message):
    with pytest.raises(RemoteError, match=message):
        remote.connect(impostor(lambda channel: channel.socket.sendall(greeting)), token=TOKEN)


def test_a_client_of_another_version_is_told_ours(server):
    with raw(server.address) as connection:
        connection.sendall(b"TENSMITH\x07\x00c\x00")
        assert connection.makefile("rb").read() == b"TENSMITH\x01\x00s\x00"


def test_a_closed_port_and_a_port_in_use_say_so(server):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(RemoteError, match=r"cannot reach the server at .* refused"):
            remote.connect(f"127.0.0.1:{reserved.getsockname()[1]}", token=TOKEN)
    with pytest.raises(RemoteError, match=r"cannot listen on .* in use"):
        remote.Tracker(port=arguments.split_address(server.address)[1], token=TOKEN)


def test_addresses(server):
    assert server.address.startswith("127.0.0.1:")
    assert (
        arguments.split_address("[::1]:80") == ("::1", 80) and arguments.join_address("::1", 80) == "[::1]:80"
    )
    assert all(map(arguments.is_loopback, ["127.0.0.1", "127.8.0.1", "::1", "::ffff:127.0.0.1"]))
    assert not any(map(arguments.is_loopback, ["0.0.0.0", "::", "192.0.2.1", "::ffff:192.0.2.1"]))
    for bad in ("board", "board:", ":80", "board:65536", ("board", 80)):
        with pytest.raises(InputError, match="host:port"):
            arguments.split_address(bad)


def test_off_loopback_both_ends_need_tls_unless_they_waive_it(off_loopback):
    for kind in (remote.Server, remote.Tracker):
        with pytest.raises(InputError, match="needs TLS"):
            kind(port=0, token=TOKEN)
    with remote.Tracker(port=0, token=TOKEN, insecure=True) as tracker:
        with pytest.raises(RemoteError, match="does not offer TLS"):
            remote.status(tracker.address, token=TOKEN)
        assert remote.status(tracker.address, token=TOKEN, insecure=True) == {"devices": [], "queue": []}


def test_a_whole_session_runs_over_tls(tls, off_loopback, artifact):
    trust = {"token": TOKEN, "tls": remote.Tls(authority=tls.authority)}
    big = np.arange(3_000_000, dtype=np.float32).reshape(-1, 3)
    with (
        remote.Tracker(port=0, token=TOKEN, tls=tls) as tracker,
        remote.Server(port=0, token=TOKEN, tls=tls, tracker=tracker.address, key="board") as server,
    ):
        with remote.request(tracker.address, "board", **trust) as session:
            assert_array_equal(session.load(artifact).run({"x": big})[0], 2 * big)
        with Wiretap(server.address) as tap, remote.connect(tap.address, **trust) as session:
            session.upload(artifact, "a telling name")
            assert session.download("a telling name") == artifact.read_bytes()
            with pytest.raises(RemoteError, match="not JSON"):
                session._connection.exchange([bytes(12)])
        assert b"telling" not in tap.heard and b"challenge" not in tap.heard
        with pytest.raises(RemoteError, match="TLS failed"):
            remote.connect(server.address, token=TOKEN)  # the system does not know this authority


def test_a_client_that_expects_tls_accepts_no_less(server, tls, tmp_path):
    with pytest.raises(RemoteError, match="does not offer TLS"):
        remote.connect(server.address, token=TOKEN, tls=tls)
    with pytest.raises(InputError, match="cannot use the certificate"):
        remote.Tracker(port=0, token=TOKEN, tls=remote.Tls(certificate=tmp_path / "absent.pem"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resources": [print]}, "resources must map"),
        ({"runner": ["qemu", 3], "target": "aarch64"}, "runner must be"),
        ({"folder": 3}, "the path of a folder"),
        ({"cache_bytes": np.arange(2)}, "cache_bytes must be"),
    ],
)
def test_a_server_s_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        remote.Server(port=0, token=TOKEN, **options)


def test_tls_takes_paths_and_does_not_show_a_key_given_instead():
    with pytest.raises(InputError, match="path of the private key, not an object of type bytes"):
        remote.Tls(private_key=b"secret")
