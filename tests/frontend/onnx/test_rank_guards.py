"""`compile` takes the rank that follows from a model, and refuses a run that would have another."""

import numpy as np
import pytest

import tensmith
from tensmith import InputError, ModelError, UnsupportedError
from tests.frontend.onnx.models import agrees, imported, numbers, parse


def squeeze_if_one(result, x, axis):
    """What exporters write for `x.squeeze(axis)`."""
    return f"""
        {result}_axis = Constant <value_ints = [{axis}]> ()
        {result}_one = Constant <value_ints = [1]> ()
        {result}_shape = Shape ({x})
        {result}_size = Gather ({result}_shape, {result}_axis)
        {result}_is = Equal ({result}_size, {result}_one)
        {result} = If ({result}_is) <
            then_branch = a () => (float[] {result}_a) {{ {result}_a = Squeeze ({x}, {result}_axis) }},
            else_branch = b () => (float[] {result}_b) {{ {result}_b = Identity ({x}) }}>
    """


@pytest.mark.parametrize(
    ("declared", "right", "wrong", "assumed"),
    [("[n, 3]", (2, 3, 1), (2, 3, 2), "true"), ("[n, 3, t]", (2, 3, 4), (2, 3, 1), "false")],
)
def test_an_output_s_declared_rank_picks_the_branch(declared, right, wrong, assumed):
    model = parse(
        f"(float[n, 3, t] x) => (float{declared} y) {{ {squeeze_if_one('s', 'x', 2)} y = Neg (s) }}"
    )
    with tensmith.compile(model) as program:
        with pytest.raises(InputError, match=f"`t == 1` is {assumed}"):
            program.run({"x": numbers(*wrong)})
        for x in (numbers(*right), numbers(5, *right[1:])):
            expected = -x[..., 0] if x.shape[2] == 1 else -x
            np.testing.assert_array_equal(program.run({"x": x})[0], expected, strict=True)


def test_later_operators_take_back_wrong_guesses():
    body = f"{squeeze_if_one('a', 'x', 2)} {squeeze_if_one('b', 'a', 0)} y = Transpose <perm = [2, 0, 1]> (b)"
    agrees(parse(f"(float[n, 3, t] x) => (float[] y) {{ {body} }}"), {"x": numbers(2, 3, 4)})


def test_squeeze_with_no_axes_keeps_a_batch_and_refuses_one_of_1():
    model = parse("(float[batch, 5, 1] x) => (float[batch, 5] y) { y = Squeeze (x) }")
    agrees(model, {"x": numbers(3, 5, 1)}, {"x": numbers(0, 5, 1)})
    with tensmith.compile(model) as program, pytest.raises(InputError, match=r"`batch == 1` is false.*pin"):
        program.run({"x": numbers(1, 5, 1)})


def test_a_rank_that_the_model_leaves_open_is_refused_unless_it_is_pinned():
    model = parse(f"(float[n, t] x) => (float[] y) {{ {squeeze_if_one('y', 'x', 1)} }}")
    with pytest.raises(UnsupportedError, match=r"`t == 1`.*output 'y'"):
        imported(model)
    with tensmith.compile(model, shapes={"t": 1}) as program:
        assert program.outputs[0].shape == ("n",)


def test_a_branch_knows_its_own_condition():
    model = parse("""(float[n, 3] x) => (float[a, b] y)
        <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}> {
        shape = Shape (x)  n = Gather (shape, zero)  single = Equal (n, one)  many = Not (single)
        y = If (many) <
            then_branch = a () => (float[] r) { r = Squeeze (x) },
            else_branch = b () => (float[] r) {
                s = Squeeze (x)  t = Neg (s)  r = Unsqueeze (t, first) }> }""")
    agrees(model, {"x": numbers(1, 3)}, {"x": numbers(4, 3)})


def test_a_wrong_guess_does_not_make_the_branch_around_it_an_error():
    model = parse(f"""(bool c, float[n, t] x) => (float[a, b] y) {{ y = If (c) <
        then_branch = p () => (float[] r) {{
            {squeeze_if_one("s", "x", 1)} r = Transpose <perm = [1, 0]> (s) }},
        else_branch = q () => (float[] r) {{ r = Neg (x) }}> }}""")
    agrees(model, {"c": np.array(True), "x": numbers(2, 3)}, {"c": np.array(False), "x": numbers(2, 1)})


def test_a_model_that_no_guess_mends_is_reported_after_a_bounded_search():
    inputs = ", ".join(f"float[n{k}] x{k}" for k in range(20))
    squeezes = " ".join(f"s{k} = Squeeze (x{k})" for k in range(20))
    model = parse(f"({inputs}) => (float[] y) {{ {squeezes} y = Concat <axis = 20> (s0, s19) }}")
    with pytest.raises(ModelError, match="axis 20 is out of range for rank 1"):
        imported(model)
