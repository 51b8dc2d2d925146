"""Whole graphs: their order, their opsets, and what is said when they are wrong."""

import contextlib
import random

import numpy as np
import onnx
import pytest
from onnx import helper

import tensmith
from tensmith.base.errors import InputError, ModelError, TensmithError, UnsupportedError
from tensmith.frontend.onnx import schemas
from tests.frontend.onnx.models import imported, parse

INPUTS = "float[2,3] x, float[4] v, int64[2] i, float[N,1] open, float[1,2,4,4] image"
CONSTANTS = """
    int64[2] twice = {-1, -1}, int64[1] five = {5}, int64[1] zero = {0},
    int64[2] huge = {4611686018427387904, 8}
"""


def graph_of(body, opset=20):
    return parse(f"({INPUTS}) => (y) <{CONSTANTS}> {{ {body} }}", opset)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(a) [p] a = Relu(b) [q] b = Relu(a)", "a cycle: 'q' -> 'p' -> 'q'"),
        ("y = Add(x, y)", "a cycle: 'Add_0' -> 'Add_0'"),
        ("[lost] y = Add(x, z)", "node 'lost' reads 'z', which nothing defines"),
        ("y = Relu(x) y = Neg(x)", "node 'Neg_1' defines 'y', which is already defined"),
        ("z = Relu(x)", "nothing defines the output 'y'"),
        (
            "[mix] y = Add(x, i)",
            "node 'mix' .Add.: its inputs A and B must have one type, but are float32 and int64",
        ),
        ("y = Sqrt(i)", "'Sqrt_0'.*cannot be int64"),
        ("y = Add(x)", "has 1 inputs, but takes at least 2"),
        ('y = Add(x, "")', "its input B is missing"),
        ("y, z = Relu(x)", "has 2 outputs, but takes at most 1"),
        ("y = Relu <alpha = 1.0> (x)", "unknown attribute 'alpha'"),
        ("y = Softmax <axis = 1.0> (x)", "'axis' must be of type INT"),
        ("y = Concat(x, x)", "attribute 'axis' is missing"),
        ("y = Softmax <axis = 2> (x)", "axis 2 is out of range for rank 2"),
        ("y = ReduceSum <keepdims = 2> (x)", "keepdims is 2, but must be one of 0, 1"),
        ("y = Add(x, v)", "'Add_0'.*3 and 4"),
        ("y = MatMul(x, v)", "inner sizes.*3 and 4"),
        ("y = Reshape(x, five)", "element counts.*6 and 5"),
        ("y = Reshape(x, twice)", "does not settle"),
        ("y = Transpose <perm = [0, 0]> (x)", "not an order"),
        ("y = Squeeze(x, zero)", "'Squeeze_0'"),
        ("y, z = Split(v, twice)", "do not add up to 4"),
        ("y = Slice(v, zero, five, zero, zero)", "a step is 0"),
        ("y = Gather(twice, five)", "'Gather_0'.*index 5 is out of range"),
        ("y = Div(five, zero)", "division by zero"),
        ("y = ConstantOfShape(twice)", "negative size"),
        ("y = Cast <to = 999> (x)", "999 is not an element type"),
        ('y = Gelu <approximate = "fast"> (x)', "must be one of 'none', 'tanh'"),
        ("y = Conv(image, image, v)", "'Conv_0'.*4 and 1"),
        ("y = Conv <group = 2> (image, image)", "channels"),
        ("y = MaxPool <kernel_shape = [2, 2], strides = [1, 0]> (image)", "cannot be below 1"),
        ("y = MaxPool <kernel_shape = [9, 9]> (image)", "negative size"),
        ("y = LayerNormalization(x, v)", "scale is float32.4., which does not fit"),
    ],
)
def test_a_malformed_graph_is_reported_with_its_node(body, message):
    with pytest.raises(ModelError, match=message):
        imported(graph_of(body))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Squeeze(open)", "rank of squeezed"),
        ("y = Cast <to = 14> (x)", "complex64 is not supported"),
        ("y = ConstantOfShape(huge)", "too large"),
        (f"s = Constant <value_ints = {[1] * 17}> () y = Expand(x, s)", "17 axes"),
        (f"y = MaxPool <kernel_shape = [1, 1], strides = [1, {2**40}]> (image)", "strides.*too large"),
    ],
)
def test_what_cannot_be_compiled_is_refused(body, message):
    with pytest.raises(UnsupportedError, match=message):
        imported(graph_of(body))


def test_unsupported_operators_are_listed_together_before_any_other_fault():
    with pytest.raises(UnsupportedError) as caught:
        imported(graph_of("a = Add(x, missing) [f] b = Foo(a) c = Foo(b) y = my.domain.Relu(c)"))
    assert (
        str(caught.value)
        == "2 operators are not supported: Foo (node 'f' and 1 more), my.domain.Relu (node 'Relu_3')"
    )


def test_a_newer_opset_is_warned_of(recwarn):
    newest = min(schemas.NEWEST_OPSET, onnx.defs.onnx_opset_version())
    imported(graph_of("y = Sqrt(x)", newest))
    assert not recwarn
    with pytest.warns(UserWarning, match=f"has opset {newest + 1}, .* up to {newest}"):
        assert imported(graph_of("y = Sqrt(x)", newest + 1)).outputs["y"].shape == (2, 3)


@pytest.mark.filterwarnings("ignore:the model has opset")
def test_an_opset_out_of_range_matters_only_to_operators_that_changed(monkeypatch):
    monkeypatch.setattr(schemas, "NEWEST_OPSET", 17)
    for opset in (6, 20, 1000):
        assert imported(graph_of("y = Sqrt(x)", opset)).outputs["y"].shape == (2, 3)
    with pytest.raises(UnsupportedError, match="ReduceMean of opset 18"):
        imported(graph_of("y = ReduceMean(x)", 18))
    with pytest.raises(UnsupportedError, match="Add of opset 6"):
        imported(graph_of("y = Add(x, x)", 6))
    with pytest.raises(ModelError, match="Gelu does not exist in opset 13"):
        imported(graph_of("y = Gelu(x)", 13))


def test_a_stale_output_shape_is_ignored_but_a_wrong_type_is_not():
    assert imported(parse("(float[2] x) => (float[9,9] y) { y = Relu(x) }")).outputs["y"].shape == (2,)
    with pytest.raises(ModelError, match="output 'y' is declared as int64, but is float32"):
        imported(parse("(float[2] x) => (int64[2] y) { y = Relu(x) }"))


def test_a_deep_graph_in_reverse_order_is_sorted_and_keeps_its_names():
    depth = 3000
    model = parse(f"(float[2] v0) => (v{depth}) {{}}")
    model.graph.node.extend(
        helper.make_node("Neg", [f"v{k}"], [f"v{k + 1}"], f"n{k}") for k in reversed(range(depth))
    )
    assert [node.sources for node in imported(model).nodes] == [(f"n{k}",) for k in range(depth)]


def test_a_huge_constant_is_not_made_at_import():
    graph = imported(parse("() => (y) <int64[2] s = {1000000, 1000000}> { y = ConstantOfShape(s) }"))
    assert sum(node.size for node in graph.nodes if node.is_constant) == 1


def test_a_size_check_survives_when_only_the_shape_is_used():
    model = parse("(float[N,3] a, float[M,3] b) => (y) { c = Concat <axis = 1> (a, b) y = Shape(c) }")
    with tensmith.compile(model) as program:
        assert program.run({"a": np.ones((2, 3)), "b": np.ones((2, 3))})[0].tolist() == [2, 6]
        with pytest.raises(InputError, match="'Concat_0'"):
            program.run({"a": np.ones((2, 3)), "b": np.ones((4, 3))})


SMALL = parse("""
    (float[1,2,4,4] x) => (float[1,3] y)
    <float[2,2,1,1] w = {1, 2, 3, 4}, int64[2] shape = {0, -1}, int64[1] a = {1}, int64[1] b = {7},
     int64[3] picks = {0, -1, 2}, float[3] g = {1, 2, 3}>
    {
        c = Conv <pads = [0, 1, 0, 0], group = 1> (x, w)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        r = Reshape(p, shape)
        s = Slice(r, a, b, a)
        t = Gather <axis = 1> (s, picks)
        n = LayerNormalization <axis = -1> (t, g)
        y = Softmax(n)
    }
""").SerializeToString()


def corruptions(count):
    for seed in range(count):
        draw, damaged = random.Random(seed), bytearray(SMALL)
        for _ in range(draw.choice((1, 1, 2, 5))):
            place = draw.randrange(len(damaged))
            damaged[place] = draw.choice((draw.randrange(256), draw.randrange(8), damaged[place] ^ 1))
        yield bytes(damaged)


def test_a_corrupt_model_is_imported_or_refused_on_purpose():
    refused = 0
    for contents in corruptions(4000):
        try:
            imported(contents)
        except TensmithError as error:
            assert error.__cause__ is None  # which would mean that only the importer's last resort caught it
            refused += 1
    assert 2000 < refused < 3900


def test_a_corrupt_model_gives_a_result_or_an_error():
    results = []
    for contents in corruptions(400):
        with contextlib.suppress(TensmithError), tensmith.compile(contents) as program:
            results.append(program.run({"x": np.ones((1, 2, 4, 4), np.float32)}))
    assert len(results) >= 5
