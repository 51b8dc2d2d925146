"""Every server here listens on loopback, on a port that the system picks."""

import subprocess

import pytest

import tensmith
from tensmith import remote
from tests.remote.lab import TOKEN
from tests.small_models import scaler


@pytest.fixture(autouse=True)
def no_token_of_the_users(monkeypatch):
    monkeypatch.delenv("TENSMITH_TOKEN", raising=False)
    monkeypatch.delenv("TENSMITH_TOKEN_FILE", raising=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with remote.Server(
        port=0, token=TOKEN, folder=folder, scratchpad_bytes=4096, cache_bytes=5 << 20
    ) as made:
        made.folder = folder
        yield made


@pytest.fixture
def session(server):
    with remote.connect(server.address, token=TOKEN) as made:
        yield made


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "scaler.tsm"
    with tensmith.compile(scaler()) as model:
        model.save(path)
    return path


@pytest.fixture
def start():
    """Starts processes, and ends them after the test."""
    processes = []

    def start(command, **options):
        processes.append(subprocess.Popen(command, text=True, **{"stdout": subprocess.PIPE, **options}))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
