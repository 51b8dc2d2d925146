"""Strings as inputs, constants and outputs, and through the operators that only move them."""

import numpy as np
import pytest

import tensmith
from tensmith.base.errors import InputError, ModelError, UnsupportedError
from tests.frontend.onnx.models import imported
from tests.frontend.onnx.text_models import AWKWARD, agrees, parse, texts

MOVES = """(string[n] x, int64[k] at) => (string[m] joined, string[k] picked, bool[n] same, string[n] other)
    <string[2] stored = {"a", "stored"}> {
    joined = Concat <axis = 0> (x, stored)
    picked = Gather (joined, at)
    a = Constant <value_string = "a"> ()
    same = Equal (x, a)
    b = Constant <value_strings = ["b"]> ()
    other = Where (same, b, x)
}"""


@pytest.fixture(scope="module")
def moves():
    with tensmith.compile(parse(MOVES)) as model:
        yield model


def test_strings_are_moved_and_compared_whole():
    agrees(parse(MOVES), {"x": texts(AWKWARD), "at": np.array([9, 2, 1, -2])}, {"x": texts([]), "at": [1]})


@pytest.mark.parametrize(
    "form", [list, np.array, lambda x: np.array(x, "T"), lambda x: [*map(str.encode, x)]]
)
def test_any_array_of_strings_is_taken(moves, form):
    (joined,) = moves.run({"x": form(["é", "a"]), "at": [0]}, ["joined"])
    assert joined.tolist() == ["é", "a", "a", "stored"] and {*map(type, joined)} == {str}


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": ["a", None]}, r"'x' must hold strings, but has a NoneType at \[1\]"),
        ({"x": [["a"], ["b", "c"]]}, r"has a list at \[0\]"),
        ({"x": np.arange(2)}, "'x' must be an array of strings, not dtype int64"),
        ({"x": [b"\xff"]}, "not UTF-8"),
        ({"x": "a"}, "needs rank 1"),
        ({}, r"missing input 'x'; the model takes 'x' object \(n,\)"),
    ],
)
def test_what_is_not_strings_is_refused(moves, feeds, message):
    with pytest.raises(InputError, match=message):
        moves.run({"at": [0], **feeds})


def test_strings_pass_through_branches_loops_and_sequences():
    model = parse("""(string[n] x, bool c, int64 count, seq(string[1]) more)
        => (string[m] grown, int64[k] steps, seq(string[1]) listed, string[1] last) {
        start = If (c) <
            then_branch = t () => (string[n] y) { y = Identity (x) },
            else_branch = e () => (string[1] y) <string[1] z = {"else"}> { y = Identity (z) }
        >
        grown, steps = Loop (count, , start) <
            body = b (int64 i, bool go, string[a] old) => (bool on, string[b] new, int64 step) {
                on = Identity (go)
                new = Concat <axis = 0> (old, x)
                step = Identity (i)
            }
        >
        listed = SequenceInsert (more, x)
        end = Constant <value_int = -1> ()
        last = SequenceAt (listed, end)
    }""")
    feeds = {"x": texts(["x\0"]), "count": np.array(2), "more": [texts(["p"]), texts(["q"])]}
    agrees(model, {**feeds, "c": np.array(True)}, {**feeds, "c": np.array(False)})


def test_a_string_input_may_have_a_default():
    model = parse('(string[1] x) => (string[1] y) <string[1] x = {"stored"}> { y = Identity (x) }')
    agrees(model, {}, {"x": texts(["fed"])})


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("y = Add (x, x)", ModelError, r"input A cannot be tensor\(string\)"),
        ("y = Concat <axis = 0> (x, i)", ModelError, "must have one type, but are string and int64"),
        ("y = Gather (i, x)", ModelError, r"input indices cannot be tensor\(string\)"),
        ("y = Identity (i)", ModelError, r"declared as string, but is tensor\(int64\)"),
        ('y = Resize <mode = "linear"> (x, , , i)', UnsupportedError, "not supported for strings"),
        ('y = ScatterElements <reduction = "add"> (x, i, x)', UnsupportedError, "reduction of strings"),
        (
            "y = If (c) <then_branch = t () => (a) { a = Identity (x) }, "
            "else_branch = e () => (b) { b = Identity (i) }>",
            ModelError,
            "differ in which values are strings",
        ),
    ],
)
def test_strings_are_never_taken_for_numbers(body, error, message):
    with pytest.raises(error, match=message):
        imported(parse(f"(string[1] x, int64[1] i, bool c) => (string[1] y) {{ {body} }}"))
