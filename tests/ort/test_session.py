"""A program that takes `ort` also runs on ONNX Runtime, and must see the same."""

import io
import logging
import pickle
import shutil
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import tensmith
import tensmith.ort
from tensmith.ort import options, watching


def model(text):
    header = '<ir_version: 10, opset_import: ["": 20], metadata_props: ["rate": "22050"]> net '
    return onnx.parser.parse_model(header + text).SerializeToString()


DOUBLE = model("(float[n] x, float[1] w = {2}) => (float[n] y) { y = Mul(x, w) }")
NOISE = model("(float[5] x) => (float[5] y) { y = RandomNormalLike(x) }")


def ones(size=2):
    return np.ones(size, "float32")


def reused_outputs(ort):
    session, seen = ort.InferenceSession(DOUBLE), []
    binding = session.io_binding()
    binding.bind_output("y")
    for value in (1, 5, 7):
        binding.bind_cpu_input("x", value * ones())
        if value == 7:
            binding.bind_output("y")
        session.run_with_iobinding(binding)
        seen += binding.get_outputs()
    return [each.numpy().tolist() for each in seen]


def objects_where_strings_are_wanted(ort):
    session = ort.InferenceSession(model("(string[n, 2] x) => (string[n, 2] y) { y = Identity(x) }"))
    return session.run(None, {"x": np.array([["a", None], [float("nan"), 3]], object)})[0].tolist()


def a_shared_arena_and_a_negative_count_of_threads(ort):
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, -1, -1, -1))
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.use_env_allocators", "1")
    settings.intra_op_num_threads = -1
    return memory.name, ort.InferenceSession(DOUBLE, settings).run(None, {"x": ones()})[0].tolist()


def an_output_that_is_its_input(ort):
    session, state = ort.InferenceSession(DOUBLE), ort.OrtValue.ortvalue_from_numpy(array := ones())
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(3):
        session.run_with_iobinding(binding)
    return array.tolist()


def a_buffer_of_the_wrong_size(ort):
    session, buffer = ort.InferenceSession(DOUBLE), ones(3)
    binding = session.io_binding()
    binding.bind_cpu_input("x", ones())
    binding.bind_output("y", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    return buffer.tolist()


def shared_values(ort):
    array = ones()
    values = [ort.OrtValue.from_dlpack(each) for each in (array, array.__dlpack__())]
    values[1].update_inplace(ort.OrtValue.ortvalue_from_numpy(3 * ones()))
    views = np.asarray(values[0]), np.from_dlpack(values[0]), values[1].numpy()
    bits = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.ones(2, "uint16"), onnx.TensorProto.BFLOAT16)
    return (
        [(view.tolist(), np.shares_memory(view, array)) for view in views],
        ort.OrtValue.from_dlpack(np.zeros((0, 3), "float32")).shape(),
        ort.OrtValue.from_dlpack(values[0]._ortvalue.to_dlpack()).data_ptr() == array.ctypes.data,
        (bits.data_type(), bits.tensor_size_in_bytes(), values[0].__dlpack_device__()),
    )


def private_attributes(ort):
    session = ort.InferenceSession(DOUBLE, providers=["CPUExecutionProvider"])
    return (
        (session._model_path, session._model_bytes, session._providers, session._provider_options),
        [value.name for value in (*session._inputs_meta, *session._outputs_meta)],
        (session._sess_options.intra_op_num_threads, session._model_meta.custom_metadata_map),
    )


@pytest.mark.parametrize(
    "program",
    [
        reused_outputs,
        an_output_that_is_its_input,
        a_buffer_of_the_wrong_size,
        shared_values,
        private_attributes,
        objects_where_strings_are_wanted,
        a_shared_arena_and_a_negative_count_of_threads,
    ],
)
def test_a_program_sees_what_onnx_runtime_shows(program):
    assert program(tensmith.ort) == program(onnxruntime)


def test_a_bound_output_follows_its_rank_from_one_variant_to_another():
    source = model("(float[N, 2] x) => (float y) { y = Squeeze(x) }")
    with tensmith.ort.InferenceSession(source) as session:
        binding = session.io_binding()
        binding.bind_output("y")
        for rows in (3, 1, 4, 1):
            binding.bind_cpu_input("x", x := np.ones((rows, 2), np.float32))
            session.run_with_iobinding(binding)
            assert binding.copy_outputs_to_cpu()[0].shape == x.squeeze().shape


def test_an_output_with_no_buffer_follows_its_shape():
    with tensmith.ort.InferenceSession(DOUBLE) as session:
        binding = session.io_binding()
        binding.bind_output("y")
        for size in (2, 3):
            binding.bind_cpu_input("x", ones(size))
            session.run_with_iobinding(binding)
            assert binding.copy_outputs_to_cpu()[0].tolist() == [2] * size


@pytest.mark.parametrize(
    ("program", "own"),
    [
        (lambda ort: ort.InferenceSession("absent.onnx"), tensmith.ModelError),
        (lambda ort: ort.InferenceSession(b"not a model"), tensmith.ModelError),
        (lambda ort: ort.InferenceSession(3), tensmith.InputError),
        (
            lambda ort: ort.InferenceSession(
                model("(float[3] a, float[2] b) => (float[n] y) {y = Add(a, b)}")
            ),
            tensmith.ModelError,
        ),
        (lambda ort: ort.InferenceSession(DOUBLE).run(None, {}), tensmith.InputError),
        (lambda ort: ort.InferenceSession(DOUBLE).run(None, {"x": ones((2, 2))}), tensmith.InputError),
        (lambda ort: ort.InferenceSession(DOUBLE).run(["z"], {"x": ones()}), tensmith.InputError),
        (lambda ort: ort.SessionOptions().get_session_config_entry("absent"), tensmith.InputError),
    ],
)
def test_an_error_is_onnx_runtimes_and_tensmiths(program, own):
    with pytest.raises(Exception) as expected:
        program(onnxruntime)
    with pytest.raises(own) as found:
        program(tensmith.ort)
    assert isinstance(found.value, expected.type)
    namesake = getattr(tensmith.ort.capi._pybind_state, expected.typename, expected.type)
    assert isinstance(found.value, namesake) and isinstance(pickle.loads(pickle.dumps(found.value)), namesake)


def test_a_seed_repeats_a_session(monkeypatch):
    def draws(seed):
        if seed is not None:
            tensmith.ort.set_seed(seed)
        with tensmith.ort.InferenceSession(NOISE) as session:
            return [session.run(None, {"x": ones(5)})[0].tolist() for _ in range(2)]

    monkeypatch.setattr(options, "_seed", None)
    assert draws(None) != draws(None)
    assert (first := draws(7)) == draws(7) != draws(-8) and first[0] != first[1]


def test_a_session_writes_an_artifact_that_opens_as_the_same_session(tmp_path):
    def shown(source, optimized=""):
        settings = tensmith.ort.SessionOptions()
        settings.optimized_model_filepath = optimized
        with tensmith.ort.InferenceSession(source, settings) as session:
            assert session.run(None, {"x": ones(), "w": 3 * ones(1)})[0].tolist() == [3, 3]
            values = session.get_inputs(), session.get_outputs()
            return values, session.get_overridable_initializers(), session.get_modelmeta()

    first, second, plain = (tmp_path / name for name in ("first.tsm", "second.tsm", "plain.tsm"))
    expected = shown(DOUBLE, str(first))
    assert shown(first, str(second)) == shown(str(second)) == expected
    with tensmith.load(first) as loaded, tensmith.compile(DOUBLE) as compiled:
        assert loaded.run({"x": ones()})[0].tolist() == [2, 2]
        compiled.save(plain)
    assert shown(plain)[0] == expected[0]
    with pytest.raises(tensmith.InputError, match="holds machine code, not ONNX"):
        shown(plain.rename(tmp_path / "disguised.onnx"))
    with pytest.raises(tensmith.ort.capi._pybind_state.Fail, match="cannot write"):
        shown(DOUBLE, str(tmp_path / "absent" / "model.tsm"))


def with_external_data(folder):
    folder.mkdir()
    proto = onnx.load_from_string(model("(float[2] x) => (float[2] y) { p = Mul(x, w) y = Add(p, b) }"))
    proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, (2 * ones(), 5 * ones()), "wb"))
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return folder / "model.onnx"


def test_under_any_other_name_a_session_writes_onnx_that_needs_nothing_of_the_first_folder(tmp_path):
    settings, source = tensmith.ort.SessionOptions(), with_external_data(tmp_path / "first")
    settings.optimized_model_filepath = saved = str(tmp_path / "optimized.onnx")
    tensmith.ort.InferenceSession(source, settings).close()
    shutil.rmtree(source.parent)
    tensmith.ort.InferenceSession(saved, settings).close()  # over the files that it reads
    for ort in (onnxruntime, tensmith.ort):
        assert ort.InferenceSession(saved).run(None, {"x": ones()})[0].tolist() == [7, 7]


@pytest.mark.parametrize("ort", [onnxruntime, tensmith.ort])
def test_options_replace_initializers(ort, tmp_path):
    path, three = with_external_data(tmp_path / "model"), ort.OrtValue.ortvalue_from_numpy(3 * ones())
    shared, external, wrong = (ort.SessionOptions() for _ in range(3))
    shared.add_initializer("w", three)
    shared.add_initializer("of another model", three)
    assert ort.InferenceSession(path, shared).run(None, {"x": ones()})[0].tolist() == [8, 8]
    (path.parent / "data").unlink()
    external.add_external_initializers(["w", "b"], [three, three])
    assert ort.InferenceSession(path.read_bytes(), external).run(None, {"x": ones()})[0].tolist() == [6, 6]
    wrong.add_external_initializers(["w", "b"], [longer := ort.OrtValue.ortvalue_from_numpy(ones(3)), longer])
    with pytest.raises(Exception, match=r"do not match|is float\[2\], but was given float\[3\]"):
        ort.InferenceSession(path.read_bytes(), wrong)


def test_a_model_in_onnx_runtimes_own_format_is_refused_by_name(tmp_path):
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = saved = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(DOUBLE, settings)
    with pytest.raises(tensmith.ModelError, match=r"own \.ort format"):
        tensmith.ort.InferenceSession(saved)


def test_a_compile_is_logged_and_a_long_one_is_shown_on_a_terminal(empty_cache, monkeypatch, caplog):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    caplog.set_level(logging.INFO, "tensmith.ort")
    for source, delay, shows in ((NOISE, 3600, False), (NOISE, 0, False), (DOUBLE, 0, True)):
        monkeypatch.setattr(watching, "BAR_DELAY_SECONDS", delay)
        tensmith.ort.InferenceSession(source).close()
        assert ("importing" in terminal.getvalue()) == shows
    assert [message.split()[0] for message in caplog.messages] == ["compiling", "compiled"] * 2
