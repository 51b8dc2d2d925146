"""Loading and running on a GPU: transfers, graphs, errors, and the machines that cannot."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensmith
from tensmith import InputError, UnsupportedError
from tensmith.api.targets import resolve_target
from tests import gpu_emulator
from tests.small_models import X, lookup, parse, scaler

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]


def counted(action):
    before = gpu_emulator.counters()
    action()
    return {name: count - before[name] for name, count in gpu_emulator.counters().items()}


def in_child(code, *arguments, **settings):
    command = [sys.executable, "-W", "default", "-c", textwrap.dedent(code), *map(str, arguments)]
    environment = gpu_emulator.environment(**settings)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture
def artifact(tmp_path):
    with tensmith.compile(scaler(), target="cuda:sm_80") as model:
        model.save(tmp_path / "scaler.tsm")
    return tmp_path / "scaler.tsm"


def test_an_artifact_runs_at_any_size_on_the_gpu_that_is_named(artifact, gpu):
    with tensmith.load(artifact, device=gpu) as model:
        for rows in (2, 0, 1, 2, 2, 2, 3_000_000, 5):  # the largest is too large to pin
            x = np.random.default_rng(rows).random((rows, 3), np.float32)
            results = model.run({"x": x})
            assert all(type(each) is np.ndarray for each in results)
            assert_array_equal(results, [2 * x, -x], strict=True)
        with gpu_emulator.counting() as launches:
            model.run({"x": X})
    assert {f"cuda:{launch.device}" for launch in launches} == {gpu}


def test_a_repeated_shape_replays_a_graph_and_waits_once():
    with tensmith.compile(scaler(), target="cuda") as model:
        assert counted(lambda: model.run({"x": X}))["launches"] == 2
        for step in range(6):
            for x in (X + step, X[:1] + step):
                assert_array_equal(model.run({"x": x}), [2 * x, -x])
        counts = counted(lambda: [model.run({"x": x}) for x in (X, X[:1])])
    assert (counts["launches"], counts["graph_launches"], counts["waits"]) == (0, 2, 2)
    assert (counts["modules_loaded"], counts["bytes_to_device"]) == (0, X.nbytes + X[:1].nbytes)


def test_many_shapes_keep_few_graphs():
    before = gpu_emulator.live()["graph_execs"]
    with tensmith.compile(scaler(), target="cuda") as model:
        for rows in range(60, 0, -1):
            for x in np.random.default_rng(rows).random((3, rows, 3), np.float32):
                assert_array_equal(model.run({"x": x}), [2 * x, -x])
        assert gpu_emulator.live()["graph_execs"] - before == 32


def test_a_bad_index_raises_as_on_the_cpu_and_the_model_lives_on():
    bad, good = ({"ids": [0, last], "offsets": [0, 0]} for last in (7, 4))
    with tensmith.compile(lookup()) as cpu, pytest.raises(InputError) as expected:
        cpu.run(bad)
    with tensmith.compile(lookup(), target="cuda") as model:
        for _ in range(4):  # launched, and then replayed
            with pytest.raises(InputError) as raised:
                model.run(bad)
            assert str(raised.value) == str(expected.value)
            assert model.run(good)[0].tolist() == [0, 40]


def test_threads_run_one_model_at_once():
    def work(seed):
        for x in np.random.default_rng(seed).random((30, 1 + seed % 3, 3), np.float32):
            assert_array_equal(model.run({"x": x}), [2 * x, -x])

    with tensmith.compile(scaler(), target="cuda") as model, ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(12)))


def test_outputs_go_into_the_callers_arrays_and_a_default_is_an_input_like_any_other():
    graph = parse("g (float[3] x, float[3] w) => (float[3] y) { y = Mul(x, w) }", w=X[1])
    with tensmith.compile(graph, target="cuda") as model:
        y = np.zeros(3, np.float32)
        assert model.run({"x": X[0]}, out={"y": y})[0] is y
        assert_array_equal([y, *model.run({"x": X[0], "w": X[0]})], [X[0] * X[1], X[0] * X[0]])


def test_seeded_random_numbers_are_the_cpus_and_a_replay_draws_new_ones():
    graph = parse("g (float[n, 3] x) => (float[n, 3] y) { y = RandomUniformLike <seed = 3.0> (x) }")
    draws = []
    for target in ("host", "cuda"):
        with tensmith.compile(graph, target=target) as model:
            draws.append([model.run({"x": X})[0] for _ in range(5)])
    assert_array_equal(*draws)
    assert len(np.unique(draws[1])) == 5 * X.size


def test_a_profile_times_each_kernel_by_events():
    with tensmith.compile(scaler(), target="cuda") as model:
        trace = model._executable.trace({"x": X})
    assert [call.name for call in trace.calls] == ["mul", "neg"]
    assert all(call.start_ns < call.end_ns and len(call.busy) == 1 for call in trace.calls)
    assert_array_equal(trace.outputs, [2 * X, -X])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "cuda", "device": "gpu0"}, InputError, "device must name a GPU"),
        ({"target": "cuda:sm_80", "device": 0}, InputError, "device must name a GPU"),
        ({"target": "cuda", "device": "cuda:64"}, UnsupportedError, "there is no GPU cuda:64"),
        ({"device": "cuda:0"}, InputError, "the target is .*, a CPU"),
        ({"target": "cuda:sm_75"}, UnsupportedError, "unknown target.*cuda:sm_80"),
    ],
)
def test_a_wrong_device_is_named(options, error, message):
    with pytest.raises(error, match=message):
        tensmith.compile(scaler(), **options)


def test_code_for_another_host_is_saved_but_not_run():
    other = replace(resolve_target("cuda:sm_80"), features=("sm_80", "riscv64"))
    with (
        tensmith.compile(scaler(), target=other) as model,
        pytest.raises(UnsupportedError, match="is riscv64"),
    ):
        model.run({"x": X})


@pytest.mark.parametrize(
    ("settings", "loading", "compiling"),
    [
        ({"driver_version": 11080}, "too old: it supports CUDA 11.8", "too old"),
        ({"devices": 0}, "finds no GPU", "finds no GPU"),
        ({"architecture": 75}, "compiled for cuda:sm_80, but cuda:0 (", "needs a GPU of sm_80"),
    ],
)
def test_a_machine_that_cannot_run_it_says_why(artifact, settings, loading, compiling):
    code = """
        import sys, tensmith
        for attempt in (tensmith.load, lambda _: tensmith.compile(b"", target="cuda")):
            try:
                attempt(sys.argv[1])
            except tensmith.UnsupportedError as error:
                print(error, tensmith.live_resources())
    """
    first, second = in_child(code, artifact, **settings).stdout.splitlines()
    assert loading in first and compiling in second and first.endswith("{}")


def test_loading_needs_no_compiler_and_warns_once_and_a_forked_child_is_refused(artifact):
    code = """
        import os, sys, tensmith
        tensmith.load(sys.argv[1]).close()
        with tensmith.load(sys.argv[1]) as model:
            model.run({"x": [[1, 2, 3]]})
            if (child := os.fork()) == 0:
                for attempt in (lambda: model.run({"x": [[1, 2, 3]]}), lambda: tensmith.load(sys.argv[1])):
                    try:
                        attempt()
                    except tensmith.UnsupportedError as error:
                        print("after a fork" in str(error), flush=True)
                model.close()
                os._exit(0)
            print(os.waitpid(child, 0)[1], model.run({"x": [[1, 2, 3]]})[0].tolist())
        print({"llvmlite", "onnx", "tensmith.ir"} & {*sys.modules})
    """
    result = in_child(code, artifact)
    assert result.stdout.splitlines() == ["True", "True", "0 [[2.0, 4.0, 6.0]]", "set()"]
    assert result.stderr.count("has run only under emulation") == 1
