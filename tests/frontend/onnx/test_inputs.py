"""Declared input sizes, defaults, and the `shapes` that pin them."""

import pytest

from tensmith.base.errors import InputError, ModelError, UnsupportedError
from tensmith.ir.expr.size import symbol
from tests.frontend.onnx.models import imported, parse

PAIR = parse("(float[N,M,3] a, float[N,1,3] b) => (y) { y = Add(a, b) }")


def shapes_of(model, shapes=None):
    return {node.name: node.shape for node in imported(model, shapes).inputs}


def test_unnamed_and_negative_sizes_get_names_of_their_own():
    model = parse('(float[?,-1,x_0,"?","past + 1"] x) => (y) { y = Relu(x) }')
    assert shapes_of(model) == {"x": tuple(map(symbol, ["x_0_", "x_1", "x_0", "x_3", "past + 1"]))}


def test_pinning_a_size_pins_it_in_every_input():
    assert shapes_of(PAIR, {"N": 2}) == {"a": (2, symbol("M"), 3), "b": (2, 1, 3)}
    assert shapes_of(PAIR, {"a": (2, 0, 3), "N": 2}) == {"a": (2, 0, 3), "b": (2, 1, 3)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"c": (1,)}, r"'c', which is neither an input \(a, b\) nor a symbolic size \(N, M\)"),
        ({"a": (1, 2)}, "has 3 axes"),
        ({"a": (1, 2, 4)}, "fixes axis 2 at 3: export the model again"),
        ({"a": (1, 2, 3), "b": (2, 1, 3)}, "N = 1 through 'a', but N = 2 through 'b'"),
        ({"a": 3}, "a sequence of sizes"),
        ({"N": -1}, "not a whole number"),
        ({"N": 1.5}, "not a whole number"),
        ([("N", 1)], "must map"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        imported(PAIR, shapes)


def test_an_input_of_unknown_rank_needs_a_shape():
    model = parse("(float[] x) => (y) { y = Relu(x) }")
    with pytest.raises(UnsupportedError, match="'x' has no declared rank"):
        imported(model)
    assert shapes_of(model, {"x": [2, 3]}) == {"x": (2, 3)}


def test_an_initializer_is_a_default_from_ir_version_4():
    graph = "(float[2] x, float[2] w = {2, 3}) => (y) { y = Mul(x, w) }"
    assert list(shapes_of(parse(graph, 8, ir_version=3))) == ["x"]
    assert imported(parse(graph, 9, ir_version=4)).inputs[1].data.tolist() == [2, 3]


def test_a_default_that_decides_a_shape_becomes_a_constant():
    model = parse(
        "(float[1,6] x, float[1] like = {0}, int64[2] rest = {2, 3}) => (y)"
        "{ n = Shape(like) s = Concat <axis = 0> (n, rest) y = Reshape(x, s) }"
    )
    assert list(shapes_of(model)) == ["x", "like"]
    assert imported(model).outputs["y"].shape == (1, 2, 3)


def test_a_default_must_fit_its_input():
    model = parse("(float[2] w = {2, 3}) => (y) { y = Relu(w) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 3
    with pytest.raises(
        ModelError, match=r"input 'w': it is float32\[3\], but its initializer is float32\[2\]"
    ):
        imported(model)
