"""The drop-ins take what ONNX Runtime takes, and compile few variants to do so."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import tensmith
from tensmith import ClosedError, InputError, TensmithError, UnsupportedError
from tensmith.api import any_rank
from tensmith.api.any_rank import AnyRankModel
from tests.frontend.onnx.models import numbers, parse
from tests.frontend.onnx.test_rank_guards import squeeze_if_one

SQUEEZE = parse("(float[batch, 3, 1] x) => (float[batch, 3] y) { y = Squeeze (x) }")


def live_models():
    return tensmith.live_resources().get("models", 0)


def variants_for(text, *all_feeds, opened=None):
    """How many models it takes to give ONNX Runtime's answers. `opened` names the second input's size."""
    proto = parse(text)
    if opened:  # the text syntax gives a default no symbolic size
        proto.graph.input[1].type.tensor_type.shape.dim[0].dim_param = opened
    data = proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    oracle, before = onnxruntime.InferenceSession(data, options), live_models()
    model = AnyRankModel(data)
    try:
        for feeds in all_feeds * 2:
            for found, expected in zip(model.run(feeds), oracle.run(None, feeds), strict=True):
                np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)
        return live_models() - before
    finally:
        model.close()
        assert live_models() == before


def xs(*shapes, **others):
    return [{"x": numbers(*shape), **others} for shape in shapes]


def test_a_squeeze_is_compiled_once_for_each_set_of_sizes_that_are_1():
    text = "(float[n, 3, t] x) => (float[] y) { s = Squeeze (x) y = Neg (s) }"
    shapes = [(n, 3, t) for n in (2, 1, 0, 5) for t in (4, 1, 7)]
    assert variants_for(text, *xs(*shapes)) == 4


def test_branches_on_one_size_share_their_variants():
    body = f"{squeeze_if_one('a', 'x', 1)} n = Neg (x) {squeeze_if_one('b', 'n', 1)} y = Mul (a, b)"
    assert (
        variants_for(f"(float[m, t] x) => (float[m] y) {{ {body} }}", *xs((2, 1), (2, 3), (1, 5), (7, 1)))
        == 2
    )


def test_gemm_takes_a_squeezed_batch_of_one_as_a_row():
    text = "(float[n, 3, 1] x, float[3, 2] w) => (float[n, 2] y) { s = Squeeze (x) y = Gemm (s, w) }"
    assert variants_for(text, *xs((4, 3, 1), (1, 3, 1), w=numbers(3, 2))) == 2


def test_nested_branches_may_give_three_ranks():
    text = f"""(float[n, t] x) => (float[] y) <int64 zero = {{0}}, int64 two = {{2}}> {{
        shape = Shape (x)  n = Gather (shape, zero)  large = Greater (n, two)
        y = If (large) <
            then_branch = p () => (float[] r) {{ r = ReduceSum <keepdims = 0> (x) }},
            else_branch = q () => (float[] s) {{ {squeeze_if_one("s", "x", 1)} }}> }}"""
    assert variants_for(text, *xs((2, 1), (2, 3), (3, 1), (4, 2), (1, 1), (1, 4))) == 3


def test_a_rank_may_depend_on_data():
    text = """(bool c, float[n] x) => (float[] y) { y = If (c) <
        then_branch = a () => (float[] r) { r = ReduceSum <keepdims = 0> (x) },
        else_branch = b () => (float[] r) { r = Neg (x) }> }"""
    assert variants_for(text, *xs((2,), (3,), c=np.array(True)), *xs((1,), (4,), c=np.array(False))) == 2
    text = "(float[n] x) => (int64[] y) { found = NonZero (x) y = Squeeze (found) }"
    assert variants_for(text, *({"x": np.float32(x)} for x in ([0, 1, 1], [0, 1], [0], [2, 0, 0]))) == 2


def test_a_guard_on_data_comes_before_the_checks_that_rest_on_it():
    text = """(float[n] x, float[k] z) => (float[] y) <float zero = {0}> {
        total = ReduceSum <keepdims = 0> (x)  c = Less (total, zero)
        s = If (c) <
            then_branch = a () => (float[] r) { r = Neg (x) },
            else_branch = b () => (float[] r) { r = ReduceSum <keepdims = 0> (x) }>
        y = Add (s, z) }"""
    feeds = [{"x": np.float32(x), "z": numbers(3)} for x in ([1, 2], [-1, -2, 0], [4, 5])]
    assert variants_for(text, *feeds) == 2
    swapped = text.replace("r = Neg (x)", "one = Constant <value_ints = [1, -1]> () r = Reshape (x, one)")
    swapped = swapped.replace("r = ReduceSum <keepdims = 0> (x)", "r = Concat <axis = 0> (x, x)")
    feeds = [{"x": np.float32(x), "z": numbers(4)} for x in ([-1, -2, 0, 0], [1, 2], [-3])]
    assert variants_for(swapped, *feeds) == 2


def test_a_rank_that_changes_within_a_run_is_refused():
    model = AnyRankModel(
        parse("""(int64 steps, float[1] x) => (float[] y) { y = Loop (steps, , x) <
            body = b (int64 i, bool go, float[?] v) => (bool more, float[?] w) {
                more = Identity (go)  s = Squeeze (v)  top = ReduceMax <keepdims = 0> (s)
                scaled = Mul (v, top)  w = Concat <axis = 0> (v, scaled) }> }""")
    )
    with pytest.raises(UnsupportedError, match="changes within one run"):
        model.run({"steps": np.array(2), "x": numbers(1)})
    model.close()


def test_sizes_that_no_rank_suits_are_an_input_error():
    model = AnyRankModel(
        parse("(float[n, 3] x) => (float[] y) { s = Squeeze (x) y = Transpose <perm = [1, 0]> (s) }")
    )
    with pytest.raises(InputError, match=r"cannot run on these inputs.*Transpose"):
        model.run({"x": numbers(1, 3)})
    assert model.run({"x": numbers(2, 3)})[0].shape == (3, 2)
    model.close()


def test_axes_that_share_a_name_may_differ():
    text = "(float[n, n] x, float[n, n] z) => (float[a, b] y) { y = MatMul (x, z) }"
    sizes = [(2, 2, 2), (1, 2, 3), (4, 5, 4), (3, 3, 3)]
    feeds = [{"x": numbers(m, k), "z": numbers(k, n)} for m, k, n in sizes]
    assert variants_for(text, *feeds) == 2
    assert variants_for(text, feeds[0], feeds[3]) == 1
    with tensmith.compile(parse(text)) as strict, pytest.raises(InputError, match="set n = 1"):
        strict.run(feeds[1])


def test_a_scalar_input_takes_any_shape():
    text = "(float x, float[2] z) => (float[] y, float[] w) { y = Neg (x) w = Mul (x, z) }"
    assert variants_for(text, *xs((), (1,), (1, 1), (3, 1), (4, 1), z=numbers(2))) == 4


def test_a_default_that_decides_a_shape_can_be_overridden():
    text = "(float[6] x, int64[2] s = {2, 3}) => (float[a, b] y) { y = Reshape (x, s) }"
    feeds = [{"x": numbers(6), "s": np.int64(s)} for s in ([3, 2], [-1, 1], [2, 3], [0, 1])]
    assert variants_for(text, *xs((6,)), *feeds) == 2


def test_a_default_that_decides_a_rank_is_compiled_for_its_value():
    text = """(float[6] x, int64[2] s = {2, 3}, float[1] w = {2}) => (float[] y) {
        r = Reshape (x, s)  y = Mul (r, w) }"""
    feeds = [
        {"x": numbers(6), "s": np.int64(s), "w": np.float32([w])} for s in ([6], [1, 3, 2]) for w in (3, 4)
    ]
    assert variants_for(text, *xs((6,)), *feeds, opened="k") == 3


def test_a_default_with_an_open_size_takes_other_lengths():
    text = "(float[n] x, float[3] w = {1, 2, 3}) => (float[m] y) { y = Concat <axis = 0> (x, w) }"
    feeds = *xs((3,), (2,)), *xs((2,), (4,), w=numbers(2)), *xs((2,), w=numbers(3))
    assert variants_for(text, *feeds, opened="n") == 2


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": numbers(2, 6)}, "needs rank 1"),
        ({"x": numbers(5)}, "needs size 6"),
        ({"s": np.int64([3, 2])}, "missing input 'x'"),
        ({"x": numbers(6), "other": numbers(1)}, "unknown input 'other'"),
        ({"x": numbers(6), "s": np.int64([6])}, r"'s' has shape \(1,\), but needs \(2,\)"),
        ({"x": numbers(5), "s": np.int64([3, 2])}, r"'x' has shape \(5,\), but needs \(6,\)"),
    ],
)
def test_what_onnx_runtime_refuses_is_refused_with_no_compiling(feeds, message):
    model = AnyRankModel(parse("(float[6] x, int64[2] s = {2, 3}) => (float[a, b] y) { y = Reshape (x, s) }"))
    before = live_models()
    with pytest.raises(InputError, match=message):
        model.run(feeds)
    assert live_models() == before
    model.close()


def test_threads_share_a_bounded_number_of_variants(monkeypatch):
    monkeypatch.setattr(any_rank, "MOST_VARIANTS", 1)
    before = live_models()
    model = AnyRankModel(parse("(float[n, t] x) => (float[] y) { y = Squeeze (x) }"))

    def work(shape):
        x = numbers(*shape)
        np.testing.assert_array_equal(model.run({"x": x}, iter(["y"]))[0], x.squeeze(), strict=True)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [(2, 3), (1, 3), (3, 1), (1, 1)] * 10))
    assert live_models() == before + 2
    model.close()
    assert live_models() == before
    with pytest.raises(ClosedError):
        work((1, 3))


def test_a_variant_outlives_its_file_but_is_never_built_from_another_model(tmp_path):
    onnx.save(SQUEEZE, path := tmp_path / "model.onnx")
    proto = onnx.load(path)
    models = AnyRankModel(path), AnyRankModel(proto)
    path.unlink()
    proto.graph.node[0].op_type = "Neg"
    feeds = {"x": numbers(1, 3, 1)}
    np.testing.assert_array_equal(models[0].run(feeds)[0], feeds["x"].squeeze(), strict=True)
    with pytest.raises(TensmithError, match="has changed"):
        models[1].run(feeds)
    for model in models:
        model.close()
