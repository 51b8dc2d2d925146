"""The commands, and the tools and the profiler behind them, on a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.cli import main
from tensmith.profiling import MetricCollector, Report
from tensmith.runtime.cuda.gpu import describe_gpu, ordinal_of
from tests import gpu_emulator
from tests.small_models import X, parse, save, scaler

SUMS = "g (float[2, 2048] x) => (float[2, 1] y) { y = ReduceSum(x, axes) }"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(scaler(), Path("scaler.onnx"))
    np.savez("in.npz", x=X)


def invoke(command):
    return CliRunner().invoke(main, command, catch_exceptions=False)


def succeed(command):
    result = invoke(command)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in command else result.stdout


def fail(command):
    result = invoke(command)
    assert result.exit_code != 0
    return result.stderr


def test_inspect_shows_ptx_and_describes_an_artifact():
    succeed("compile scaler.onnx --target cuda:sm_90")
    facts = succeed("inspect scaler.tsm --json")
    assert facts["target"] == "cuda:sm_90" and len(facts["blocks"]) == 2
    assert "threads  0 shared bytes" in succeed("inspect scaler.tsm")
    for command in ("scaler.tsm", "scaler.onnx --target cuda:sm_90"):
        programs = succeed(f"inspect {command} --show ptx --json")["programs"]
        assert [each["title"] for each in programs] == [*facts["blocks"]]
        assert all(".target sm_90" in x["text"] and f".entry {x['title']}(" in x["text"] for x in programs)
    assert "apart from ptx" in fail("inspect scaler.tsm --show llvm")
    assert "needs a GPU's target" in fail("inspect scaler.onnx --show ptx")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("compile scaler.onnx --library --target cuda:sm_80", "a library runs on a CPU"),
        ("server --target cuda:sm_80 --runner true --token-file token", "a runner has only a CPU"),
        ("run scaler.onnx --inputs in.npz --device cuda:0", "a CPU; for a GPU, use 'cuda'"),
        ("run scaler.onnx --inputs in.npz --target cuda:sm_80 --device 0", "device must name a GPU"),
    ],
)
def test_what_needs_the_other_kind_of_device_is_refused(command, message):
    Path("token").write_text("a token for this test alone")
    assert message in fail(command)
    assert not list(Path().glob("lib*"))


@pytest.mark.cuda
def test_run_bench_and_compare(gpu):
    succeed(f"compile scaler.onnx --target cuda --device {gpu}")
    for model in ("scaler.tsm", "scaler.onnx --target cuda"):
        outputs = succeed(f"run {model} --device {gpu} --inputs in.npz --json")["outputs"]
        assert [each["values"] for each in outputs] == [(2 * X).tolist(), (-X).tolist()]
    assert succeed(f"bench scaler.tsm --device {gpu} --repeats 3 --seconds 0 --json")["threads"] == 1
    assert "a CPU's caches" in fail("bench scaler.tsm --flush-cache")
    assert "there is no GPU cuda:99" in fail("run scaler.tsm --device cuda:99 --inputs in.npz")
    assert "agrees" in succeed(f"compare scaler.onnx --target cuda --device {gpu}")
    np.savez("wrong.npz", y=2 * X, z=X)
    result = invoke("compare scaler.onnx --target cuda --inputs in.npz --against wrong.npz")
    assert result.exit_code == 3 and "(Neg)" in result.stdout


@pytest.mark.cuda
def test_compare_uses_only_the_gpu_that_it_is_given(gpu):
    with gpu_emulator.counting() as launches:
        assert tensmith.compare(scaler(), {"x": X}, target="cuda", device=gpu).ok
    assert {launch.device for launch in launches} == {ordinal_of(gpu)} and len(launches) > 2


@pytest.mark.cuda
def test_a_profile_has_the_limits_of_the_gpu(gpu):
    command = f"profile scaler.onnx --target cuda --device {gpu} --runs 2 --warmup 0"
    table = succeed(f"{command} -o p.json -o p.html -o p.trace.json")
    report, name = Report.from_json(Path("p.json").read_text()), describe_gpu(ordinal_of(gpu)).name
    assert (report.machine.name, report.machine.device, len(report.calls)) == (name, gpu, 2)
    assert all(0 < call.duration_us < report.total_us for call in report.calls)
    assert f"{name}, {gpu}: rated for" in table and "Busy threads" not in Path("p.html").read_text()
    with gpu_emulator.settings(architecture=90):  # NVIDIA gives 67 TFLOP/s and 3.35 TB/s for its H100 SXM
        assert (report.machine.peak_gflops, report.machine.bandwidth_gbps) == pytest.approx(
            (67e3, 3350), 0.01
        )


@pytest.mark.cuda
def test_a_users_collector_is_told_the_gpu_and_a_cpus_counters_refuse(gpu):
    class Launches(MetricCollector):
        def setup(self, devices):
            self.names = [device.name for device in devices]

        def start(self): ...

        def stop(self):
            return {"launches": 1}

    with tensmith.compile(scaler(), target="cuda", device=gpu) as model:
        report = model.profile({"x": X}, [collector := Launches()], runs=1, warmup=0)
    assert (report.metrics, collector.names) == ({"launches": 2}, [gpu])
    assert "count a CPU's events" in fail("profile scaler.onnx --target cuda --runs 1 --perf task-clock")


@pytest.mark.cuda
def test_tune_measures_a_gpus_choices(gpu):
    save(parse(SUMS, axes=np.array([1])), Path("sums.onnx"))
    assert succeed(f"tune sums.onnx --target cuda --device {gpu} --budget 0 --json")["trials"] == 1
    records = [json.loads(line) for line in Path("sums.jsonl").read_text().splitlines()]
    assert records and all(x["cpu"].startswith("cuda:sm_") and x["choices"] and x["ratio"] for x in records)
    assert "y  float32  [2, 1]  2048 2048" in succeed_on_ones("sums.onnx --target cuda --tuning sums.jsonl")


def succeed_on_ones(model):
    np.savez("ones.npz", x=np.ones((2, 2048), np.float32))
    return succeed(f"run {model} --inputs ones.npz")


@pytest.mark.cuda
def test_doctor_tests_a_gpu(gpu):
    facts = succeed(f"doctor --device {gpu} --json")
    assert facts["gpu_driver"].startswith("CUDA 1") and "multiprocessors" in facts[gpu]
    assert facts["gpu_self_test"].startswith("passed") and facts["gpu_self_test"].endswith(gpu)
    assert "there is no GPU cuda:99" in invoke("doctor --device cuda:99").stdout


@pytest.mark.cuda
def test_a_driver_that_is_too_old_is_a_fact_and_no_problem():
    command = [sys.executable, "-m", "tensmith", "doctor", "--json"]
    environment = gpu_emulator.environment(driver_version=11080)
    facts = json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
    assert facts["gpu_driver"] == "CUDA 11.8" and "too old" in facts["gpu"] and not facts["problems"]
