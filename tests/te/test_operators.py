"""Users' operators in ONNX models and in programs."""

import numpy as np
import onnx.parser
import pytest

import tensmith
from tensmith import lang, te

X = np.random.default_rng(0).standard_normal((5, 8)).astype(np.float32)


def model(body, inputs="float[n, 8] x"):
    header = '<ir_version: 8, opset_import: ["": 17, "my": 1]>'
    return onnx.parser.parse_model(f"{header} g({inputs}) => (float[] y) {{ {body} }}")


@pytest.fixture
def register():
    operators = []

    def add(define, name):
        operators.append(te.operator(define))
        operators[-1].register("my", name)

    yield add
    for each in operators:
        each.unregister()


def leaky(x, *, slope=0.5):
    return te.compute(x.shape, lambda *i: te.where(x[i] > 0, x[i], x[i] * slope), "leaky")


def centred(x):
    k = te.reduce_axis(x.shape[0])
    mean = te.compute(x.shape[1:], lambda j: te.sum(x[k, j], k) / x.shape[0], "mean")
    return te.compute(x.shape, lambda i, j: x[i, j] - mean[j], "centred"), mean


def test_it_fuses_into_a_product_and_past_a_transpose(register):
    register(leaky, "Leaky")
    body = "p = MatMul(x, w) t = Transpose(p) l = my.Leaky<slope = 0.25>(t) u = Transpose(l) y = Neg(u)"
    with tensmith.compile(model(body, "float[n, 8] x, float[8, 5] w")) as compiled:
        (y,) = compiled.run({"x": X, "w": X.T})
        assert [call.name for call in compiled._executable.manifest.calls] == ["matmul_te_leaky_neg"]
    np.testing.assert_allclose(y, -np.maximum(X @ X.T, X @ X.T / 4), rtol=1e-5, atol=1e-5)


def test_it_may_have_several_stages_and_outputs(register):
    register(centred, "Centred")
    with tensmith.compile(model("c, m = my.Centred(x) y = Mul(c, m)")) as compiled:
        np.testing.assert_allclose(compiled.run({"x": X})[0], (X - X.mean(0)) * X.mean(0), atol=1e-6)


def test_on_constants_it_is_folded_by_its_formula_and_not_by_its_name(register):
    def mirrored(x):
        assert x.shape == x.shape[:1]
        return te.compute(x.shape, lambda i: x[x.shape[0] - 1 - i], "reshape")

    register(mirrored, "Mirror")
    body = "c = Constant<value_floats = [1.0, 2.0]>() m = my.Mirror(c) z = my.Mirror(x) y = Add(m, z)"
    with tensmith.compile(model(body, "float[n] x")) as compiled:
        assert compiled.run({"x": [10, 20]})[0].tolist() == [22, 11]


def test_the_compile_cache_tells_definitions_apart(register, empty_cache):
    for factor, entries in ((2, 1), (3, 2), (2, 2)):
        register(lambda x, factor=factor: te.compute(x.shape, lambda *i: x[i] * factor), "Scale")
        with tensmith.compile(model("y = my.Scale(x)")) as compiled:
            np.testing.assert_array_equal(compiled.run({"x": X})[0], X * factor)
        assert len(list(empty_cache.glob("*.tsm"))) == entries


def test_a_node_that_does_not_fit_is_refused(register):
    with pytest.raises(tensmith.UnsupportedError, match=r"my\.Leaky"):
        tensmith.compile(model("y = my.Leaky(x)"))
    register(leaky, "Leaky")
    with pytest.raises(tensmith.ModelError, match=r"\(Leaky\): leaky: .* argument 'alpha'"):
        tensmith.compile(model("y = my.Leaky<alpha = 1.0>(x)"))
    with pytest.raises(tensmith.InputError, match="ONNX's own"):
        te.operator(leaky).register("", "Relu")


@pytest.mark.parametrize("kind", ["debug", "vm"])
def test_it_runs_in_a_program_on_sizes_known_only_at_run_time(kind):
    @te.operator
    def tiled(x, *, count):
        return te.compute((count,), lambda i: x[i % x.shape[0]] / x.shape[0])

    x = lang.var("x", ("n", 8))
    rows, mean = te.operator(centred)(te.operator(leaky)(x, slope=0.25))
    result = tiled(lang.unique(lang.floor(mean * 4)), count=x.shape[0] * 2), rows
    with lang.create_executor(kind) as executor:
        first, second = executor.evaluate(lang.function([x], lang.tuple_(*result)))(X)
    y = np.maximum(X, X / 4)
    levels = np.unique(np.floor(y.mean(0) * 4))
    np.testing.assert_allclose(first, np.resize(levels, 10) / len(levels), rtol=1e-6)
    np.testing.assert_allclose(second, y - y.mean(0), atol=1e-6)


def test_in_a_program_it_takes_numpys_scalars_and_blames_the_users_line():
    operator, x = te.operator(leaky), lang.var("x", ("n",))
    with lang.create_executor() as executor:
        assert executor.evaluate(operator(x, slope=np.float32(0.25)), {x: [-4]}) == -1
    with pytest.raises(tensmith.ModelError, match=r"(?s)'slope' is a tensor.*test_operators\.py"):
        operator(x, slope=x[0])


def test_a_symbolic_size_is_no_python_number_and_none_is_no_dtype():
    x = te.placeholder("x", ("n",))
    with pytest.raises(tensmith.ModelError, match=r"n is not a Python number.*reduce_axis"):
        te.compute((), lambda: sum(+x[i] for i in range(x.shape[0])))
    with pytest.raises(tensmith.ModelError, match="None is not one of the dtypes"):
        te.placeholder("x", (1,), None)
