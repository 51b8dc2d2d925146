import numpy as np
import onnx
import pytest

from tensmith.base.errors import ModelError, UnsupportedError
from tests.frontend.onnx.models import assert_same, compiled, imported


def model(body, *functions, opset=18):
    header = '<ir_version: 9, opset_import: ["" : 18, "my" : 1]> g (float[N] x) => (float[N] y)'
    preamble = f'<domain: "my", opset_import: ["" : {opset}, "my" : 1]>'
    return onnx.parser.parse_model(f"{header} {{ {body} }} " + "".join(preamble + f for f in functions))


def test_calls_nest_and_pass_on_attributes_defaults_and_omitted_inputs():
    source = model(
        "t, u = my.outer<slope=0.5>(x)  v, w = my.outer(t)  y = Sum(u, v, w)",
        "outer <slope: float = 2.0> (a, top) => (b, a)"
        "{ t = my.inner<s: float = @slope>(a)  b = Clip(t, , top) }",
        "inner <s> (a) => (t) { t = LeakyRelu<alpha: float = @s>(a) }",
    )
    assert_same(compiled(source, {"x": np.float32([-4, 3])}), [np.float32([-10, 9])])


def test_an_error_names_the_call_and_the_node_inside():
    with pytest.raises(UnsupportedError, match=r"Strange \(node 'f_0/Strange_0'"):
        imported(model("y = my.f(x)", "f (a) => (b) { b = Strange(a) }"))


def test_recursion_is_an_error():
    with pytest.raises(ModelError, match="'f' calls itself"):
        imported(model("y = my.f(x)", "f (a) => (b) { b = my.h(a) }", "h (a) => (b) { b = my.f(a) }"))


def test_calls_that_multiply_are_refused_before_they_are_made():
    chain = [f"f{n} (a) => (b) {{ t = my.f{n + 1}(a)  b = my.f{n + 1}(t) }}" for n in range(40)]
    with pytest.raises(UnsupportedError, match="more than 500,000 nodes"):
        imported(model("y = my.f0(x)", *chain, "f40 (a) => (b) { b = Neg(a) }"))


def test_an_operator_cannot_change_its_meaning_between_opsets():
    with pytest.raises(ModelError, match="Softmax of opset 11"):
        imported(model("y = my.f(x)", "f (a) => (b) { b = Softmax(a) }", opset=11))
