import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

from tensmith import remote
from tensmith.cli import main
from tests.remote.lab import TOKEN
from tests.small_models import X, save, scaler

POWER = """
import contextlib, pathlib

@contextlib.contextmanager
def vote():
    pathlib.Path("powered").touch()
    yield
    pathlib.Path("powered").unlink()
"""


@contextmanager
def serving(folder, command):
    arguments = [sys.executable, "-m", "tensmith", *command.split(), "--port=0", "--token-file=token"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, cwd=folder, **pipes) as process:
        try:
            yield process.stdout.readline().removeprefix("listening on ").strip()
        finally:
            process.terminate()
            _, log = process.communicate(timeout=60)
    assert process.returncode == 0 and "Traceback" not in log and TOKEN not in log


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    (folder / "token").write_text(TOKEN)
    (folder / "power.py").write_text(POWER)
    (folder / "files").mkdir()
    save(scaler(), folder / "scaler.onnx")
    np.savez(folder / "in.npz", x=X)
    with ExitStack() as stack:
        tracker = stack.enter_context(serving(folder, "tracker"))
        options = f"--tracker {tracker} --key board --threads 1 --resource power:vote --folder files"
        server = stack.enter_context(serving(folder, f"server {options}"))
        yield SimpleNamespace(folder=folder, tracker=tracker, server=server)
    assert not os.listdir(folder / "files")


@pytest.fixture(autouse=True)
def inside(lab, monkeypatch):
    monkeypatch.chdir(lab.folder)
    monkeypatch.delenv("TENSMITH_TOKEN_FILE", raising=False)
    monkeypatch.setenv("TENSMITH_TOKEN", TOKEN)


def invoke(command, status=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result.stderr if status else result.stdout


def test_run_goes_through_the_tracker(lab):
    invoke(f"run scaler.onnx --inputs in.npz -o out.npz --remote {lab.tracker} --key board --priority 1")
    with np.load("out.npz") as outputs:
        assert_array_equal(outputs["y"], 2 * X)


def test_bench_and_profile_go_straight_to_a_server(lab):
    invoke("compile scaler.onnx")
    figures = json.loads(invoke(f"bench scaler.tsm --shape n=5 --repeats 4 --json --remote {lab.server}"))
    assert (figures["repeats"], figures["threads"], figures["shapes"]) == (4, 1, {"x": [5, 3]})
    report = json.loads(invoke(f"profile scaler.onnx --runs 2 --warmup 0 --json --remote {lab.server}"))
    assert report["name"] == "scaler.onnx" and report["calls"]


def test_the_tracker_shows_devices_and_holders(lab):
    assert "free" in invoke(f"tracker --status {lab.tracker}")
    with remote.request(lab.tracker, "board", name="Ada"):
        assert Path("powered").exists()
        assert "held by Ada" in invoke(f"tracker --status {lab.tracker}")
        assert json.loads(invoke(f"tracker --status {lab.tracker} --json"))["devices"][0]["holder"] == "Ada"
        assert "Ada holds it" in invoke(f"bench scaler.onnx --remote {lab.server} --timeout 0", 1)
    assert not Path("powered").exists()


def test_mistakes_get_a_short_message(lab):
    Path("wrong").write_text("another")
    assert "the token is wrong" in invoke(f"run scaler.onnx --remote {lab.server} --token-file wrong", 1)
    assert "it is a tracker" in invoke(f"run scaler.onnx --remote {lab.tracker}", 1)
    assert "--key needs --remote" in invoke("run scaler.onnx --key board", 2)
    assert "MODULE:FUNCTION" in invoke("server --port 0 --resource nowhere:vote", 2)
    assert "No such option" in invoke("server --port 0 --token secret", 2)
