"""`CUDAExecutionProvider`, and `OrtValue`s and bindings on a GPU."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensmith
from tensmith import ort
from tensmith.runtime.cuda.gpu import ordinal_of
from tests import gpu_emulator
from tests.small_models import X, parse, scaler

pytestmark = pytest.mark.cuda
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def number(gpu):
    return ordinal_of(gpu)


@pytest.fixture
def session(number):
    with ort.InferenceSession(scaler(), providers=[(CUDA, {"device_id": number}), CPU]) as made:
        yield made


def test_the_first_provider_takes_the_model(session, number):
    assert (ort.get_available_providers(), ort.get_device()) == ([CUDA, CPU], "GPU")
    assert session.get_provider_options() == {CUDA: {"device_id": str(number)}, CPU: {}}
    for providers, options, expected, devices in [
        ([CPU, CUDA], None, [CPU], set()),
        ([CUDA], None, [CUDA, CPU], {0}),
        (None, None, [CPU], set()),
        ([CUDA], [{"device_id": str(number)}], [CUDA, CPU], {number}),
    ]:
        session.set_providers(providers, options)
        assert session.get_providers() == expected
        assert_array_equal(session.run(None, {"x": X}), [2 * X, -X])
        with gpu_emulator.counting() as launches:
            session.run(None, {"x": X})
        assert {launch.device for launch in launches} == devices


def test_a_gpu_that_fails_falls_back_unless_that_is_forbidden(gpu):
    absent, options = [(CUDA, {"device_id": 99})], ort.SessionOptions()
    with pytest.warns(UserWarning, match="runs on CPUExecutionProvider.*no GPU cuda:99"):
        session = ort.InferenceSession(scaler(), providers=absent)
    with session:
        session.disable_fallback()
        with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match="cuda:99"):
            session.set_providers(absent)
        assert session.get_providers() == [CPU]
        assert_array_equal(session.run(["z"], {"x": X})[0], -X)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(tensmith.UnsupportedError, match="cuda:99"):
        ort.InferenceSession(scaler(), options, absent)
    with pytest.raises(ValueError, match="takes options like"):
        ort.InferenceSession(scaler(), providers=[(CUDA, {"device_id": -1})])


@pytest.mark.parametrize("shape", ["2, 3", ""])  # with no rank, it is compiled only when it is run
def test_a_model_that_the_gpu_refuses_runs_on_the_cpu(gpu, empty_cache, monkeypatch, shape):
    def refuse(*_):
        raise tensmith.UnsupportedError("Neg has no kernel")

    monkeypatch.setattr("tensmith.backends.cuda.backend.CudaBackend.kernel", refuse)
    source = parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}")
    with (
        pytest.warns(UserWarning, match="Neg has no kernel"),
        ort.InferenceSession(source, None, [CUDA]) as session,
    ):
        assert_array_equal(session.run(None, {"x": ort.OrtValue.ortvalue_from_numpy(X, "cuda")})[0], -X)
    assert session.get_providers() == [CPU]


def test_with_no_usable_driver_only_the_cpu_is_listed():
    code = "import tensmith.ort as ort; print(ort.get_available_providers(), ort.get_device())"
    environment = gpu_emulator.environment(driver_version=11080)
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == f"{[CPU]} CPU\n"
    )


def test_a_value_lives_on_the_gpu(session, number):
    value = ort.OrtValue.ortvalue_from_numpy(X, "cuda", number)
    facts = value.device_name(), value.shape(), value.data_type(), value.tensor_size_in_bytes()
    assert facts == ("cuda", [2, 3], "tensor(float)", 24) and value.__dlpack_device__() == (2, number)
    for source in (value, value.to_dlpack()):
        shared = ort.OrtValue.from_dlpack(source)
        assert (shared.device_name(), shared.data_ptr()) == ("cuda", value.data_ptr())
    shared.update_inplace(X + 1)
    results = session.run(None, {"x": value})
    assert all(type(each) is np.ndarray for each in results)
    assert_array_equal(results, [2 * X + 2, -X - 1])
    with ort.InferenceSession(scaler()) as on_cpu:
        assert_array_equal(on_cpu.run(["z"], {"x": value})[0], -X - 1)
    with pytest.raises(RuntimeError, match="does not fit"):
        value.update_inplace(X.T)
    with pytest.raises(tensmith.UnsupportedError, match="cannot be on a GPU"):
        ort.OrtValue.ortvalue_from_numpy(np.array(["text"]), "cuda")


@pytest.mark.parametrize("feeds_there", [True, False])
def test_a_binding_puts_each_output_where_it_is_asked_for(session, number, feeds_there):
    x = ort.OrtValue.ortvalue_from_numpy(X.copy(), "cuda" if feeds_there else "cpu", number)
    y, z = ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "cuda", number), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", x.device_name(), number, np.float32, X.shape, x.data_ptr())
    binding.bind_output("y", "cuda", number, np.float32, X.shape, y.data_ptr())
    binding.bind_output("z", "cpu", 0, np.float32, X.shape, z.ctypes.data)
    session.run_with_iobinding(binding)
    assert_array_equal([y.numpy(), z], [2 * X, -X])
    binding.bind_output("y", "cpu")
    binding.bind_output("z", "cuda", number)
    for scale in (1, 3):
        x.update_inplace(scale * X)
        session.run_with_iobinding(binding)
        assert [each.device_name() for each in binding.get_outputs()] == ["cpu", "cuda"]
        assert_array_equal(binding.copy_outputs_to_cpu(), [2 * scale * X, -scale * X])


def test_a_saved_session_and_an_input_of_any_rank(gpu, number, tmp_path):
    options, providers = ort.SessionOptions(), [(CUDA, {"device_id": number})]
    options.optimized_model_filepath = path = str(tmp_path / "scaler.tsm")
    ort.InferenceSession(scaler(), options, providers).close()
    x = ort.OrtValue.ortvalue_from_numpy(X, "cuda", number)
    for source, expected in ((path, 2 * X), (parse("g (float[] x) => (float[] y) { y = Neg(x) }"), -X)):
        with ort.InferenceSession(source, providers=providers) as session:
            assert session.get_providers() == [CUDA, CPU]
            assert_array_equal(session.run(["y"], {"x": x})[0], expected)
