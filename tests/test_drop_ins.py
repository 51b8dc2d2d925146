"""Each program for `tensmith.ort` also runs on ONNX Runtime, and must see the same."""

import json
import queue
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import tensmith
import tensmith.onnx_backend as backend
import tensmith.ort

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 20], producer_name: "maker", metadata_props: ["rate": "22050"]>
    net (float[batch, 3] x, int64[?] n, float[3] w = {1, 2, 3}) => (float[batch, 3] y, int64[?] m) {
        y = Mul(x, w)
        m = Neg(n)
    }""")
FEEDS = {"x": np.arange(6, dtype="float32").reshape(2, 3), "n": np.array([4, 5])}


def described(ort):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_free_dimension_override_by_name("absent", 2)
    session = ort.InferenceSession(MODEL.SerializeToString(), options, providers=["CPUExecutionProvider"])
    values = (*session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers())
    meta = session.get_modelmeta()
    return (
        [(value.name, value.type, value.shape) for value in values],
        (meta.producer_name, meta.graph_name, meta.version, meta.custom_metadata_map),
        (session.get_providers(), session.get_provider_options(), session.end_profiling()),
        options.get_session_config_entry("session.intra_op.allow_spinning"),
    )


def results(ort):
    session = ort.InferenceSession(MODEL.SerializeToString())
    found = session.run(None, FEEDS) + session.run(["m"], FEEDS, ort.RunOptions()) + session.run([], FEEDS)
    found += session.run(["y"], FEEDS | {"w": ort.OrtValue.ortvalue_from_numpy(np.ones(3, "float32"))})
    binding, buffer = session.io_binding(), np.zeros((2, 3), "float32")
    binding.bind_cpu_input("n", FEEDS["n"])
    binding.bind_input("x", "cpu", 0, np.float32, (2, 3), FEEDS["x"].ctypes.data)
    binding.bind_output("m")
    binding.bind_output("y", "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
    session.run_with_iobinding(binding)
    found += [buffer, *binding.copy_outputs_to_cpu()]
    return [each.tolist() for each in found], [(v.data_type(), v.shape()) for v in binding.get_outputs()]


@pytest.mark.parametrize("program", [described, results])
def test_a_program_sees_what_onnx_runtime_shows(program):
    assert program(tensmith.ort) == program(onnxruntime)


def test_another_provider_warns_and_runs_are_traced(tmp_path):
    options, answers = tensmith.ort.SessionOptions(), queue.Queue()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    with pytest.warns(UserWarning, match="TensorrtExecutionProvider"):
        session = tensmith.ort.InferenceSession(MODEL, options, [("TensorrtExecutionProvider", {})])
    with session:
        for feeds, expected in ((FEEDS, ([[-4, -5]], "")), ({}, ([], "missing"))):
            session.run_async(["m"], feeds, lambda found, _, error: answers.put((found, error)), None)
            found, error = answers.get(timeout=10)
            assert ([each.tolist() for each in found], error[:7]) == expected
        assert [each["name"] for each in json.loads(Path(session.end_profiling()).read_text())] == [
            "model_run"
        ]
    with pytest.raises(tensmith.ClosedError):
        session.run(None, FEEDS)


def test_the_backend_takes_lists_and_mappings():
    with backend.prepare(MODEL, "CPU", rtol=0.1) as prepared:
        for inputs in (FEEDS, list(FEEDS.values())):
            outputs = prepared.run(inputs)
            assert outputs[0].tolist() == [[0, 2, 6], [3, 8, 15]] and outputs["m"].tolist() == [-4, -5]
    with pytest.raises(tensmith.UnsupportedError, match="CUDA"):
        backend.prepare(MODEL, "CUDA")


def test_the_backend_runs_a_node():
    node = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(node, [FEEDS["x"], np.float32(2)])[0].tolist() == [[0, 1, 2], [2, 2, 2]]


def test_sequences_and_optionals_pass_through():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        net (seq(float[n]) xs, optional(float[2]) maybe) => (seq(float[n]) ys, bool given) {
            ys = SequenceErase(xs)
            given = OptionalHasElement(maybe)
        }""").SerializeToString()
    feeds, seen = {"xs": [np.ones(2, "float32"), np.ones(3, "float32")], "maybe": None}, []
    for ort in (tensmith.ort, onnxruntime):
        session = ort.InferenceSession(model)
        (ys, given), values = session.run(None, feeds), (*session.get_inputs(), *session.get_outputs())
        seen.append(([y.tolist() for y in ys], given.item(), [(x.type, x.shape) for x in values]))
    assert seen[0] == seen[1]
    assert len(backend.run_model(model, list(feeds.values()))["ys"]) == 1


def test_an_input_with_no_rank_takes_any():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> net (float[] x) => (float[] y) { y = Neg(x) }'
    )
    with backend.prepare(model) as prepared:
        for x in (FEEDS["x"], FEEDS["x"][0]):
            np.testing.assert_array_equal(prepared.run(x)[0], -x)
