"""Operators that update a donated input in place, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tensmith
from tests.frontend.onnx.models import assert_same, numbers, parse, with_defaults


def oracle(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(
    ("node", "where", "new"),
    [
        ("TensorScatter<axis=1>(x, new, at)", [4, 0], (2, 3, 20)),
        ('TensorScatter<axis=1, mode="circular">(x, new, at)', [6, 16], (2, 3, 20)),
        ("ScatterND(x, at, new)", [[1, 6], [0, -2]], (2, 20)),
        ('ScatterElements<axis=1, reduction="add">(x, at, new)', [[[3, 1], [3, 0]]], (1, 2, 2)),
    ],
)
def test_scatters(node, where, new):
    feeds = {"x": numbers(2, 7, 20), "at": np.array(where), "new": numbers(*new)}
    inputs = f"float[2,C,20] x, int64{list(np.shape(where))} at, float{list(new)} new"
    model = parse(f"({inputs}) => (float[2,C,20] y) {{ y = {node} }}", opset=24, ir_version=10)
    expected = oracle(model).run(None, feeds)
    with tensmith.compile(model) as copying, tensmith.compile(model, donate=["x"]) as donating:
        assert copying.run(feeds)[0] is not feeds["x"]
        assert donating.run(feeds)[0] is feeds["x"]
    assert_same([feeds["x"]], expected)


def test_a_donated_default_is_never_written():
    model = parse("(float[4] x, int64[1,1] at, float[1] new) => (float[4] y) { y = ScatterND(x, at, new) }")
    with tensmith.compile(with_defaults(model, {"x": np.zeros(4, "float32")}), donate=["x"]) as program:
        for at in (1, 2):
            assert_same(program.run({"at": [[at]], "new": [1]}), [np.eye(4, dtype="float32")[at]])


def test_group_query_attention_shares_its_past_and_present():
    model = parse(
        """(float[N,M,64] q, float[N,M,32] k, float[N,M,32] v, float[N,2,C,16] old_k, float[N,2,C,16] old_v,
        int32[N] last, int32 total, float[16,8] c, float[16,8] s)
        => (float[N,M,64] y, float[N,2,C,16] new_k, float[N,2,C,16] new_v) {
        y, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
            (q, k, v, old_k, old_v, last, total, c, s) }"""
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    session, random = oracle(model), np.random.default_rng(0)
    ours, theirs = ([np.full((2, 2, 9, 16), np.nan, "float32") for _ in "kv"] for _ in range(2))

    def feeds_for(tokens, lengths):
        widths = {"q": 64, "k": 32, "v": 32}
        feeds = {
            name: random.standard_normal((2, tokens, width), "float32") for name, width in widths.items()
        }
        feeds |= {"last": np.int32(lengths) - 1, "total": np.array(max(lengths), "int32")}
        return feeds | {"c": np.cos(numbers(16, 8)), "s": np.sin(numbers(16, 8))}

    def shared_run(feeds):
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("y")
        for name, cache in zip("kv", theirs):
            binding.bind_input(f"old_{name}", "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
            binding.bind_output(f"new_{name}", "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    with tensmith.compile(model, donate=["old_k", "old_v"]) as program:
        caches = {"old_k": ours[0], "old_v": ours[1]}
        for tokens, lengths in (4, [4, 4]), (1, [5, 3]), (1, [6, 4]):
            feeds = feeds_for(tokens, lengths)
            outputs = program.run(feeds | caches)
            assert outputs[1] is ours[0] and outputs[2] is ours[1]
            assert np.isfinite(outputs[0]).all()
            assert_same(outputs, shared_run(feeds))
        with pytest.raises(tensmith.InputError, match="is 10, but a donated cache cannot grow"):
            program.run(feeds_for(1, [10, 5]) | caches)
