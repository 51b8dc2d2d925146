"""Sequences and optionals, inside a model and at its interface."""

import numpy as np
import pytest

import tensmith
from tensmith.base.errors import InputError, ModelError
from tests.frontend.onnx.models import agrees, imported, numbers, parse

EDITS = """(seq(float[?, 2]) s, float[n, 2] x, int64 at)
    => (seq(float[?, 2]) t, float[?, 2] y, float[?, 2] all) {
    longer = SequenceInsert (s, x, at)
    y = SequenceAt (longer, at)
    all = ConcatFromSequence <axis = 0> (longer)
    t = SequenceErase (longer) }"""


def test_a_sequence_of_known_length_leaves_no_trace():
    model = parse("""(float[3, n] x) => (float[n, 2] y) <int64 second = {1}> {
        s = SplitToSequence <keepdims = 0> (x)
        t = SequenceErase (s, second)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (t) }""")
    assert not any(node.is_control for node in imported(model).nodes)
    agrees(model, {"x": numbers(3, 4)})


def test_a_fixed_position_out_of_range_is_an_error():
    with pytest.raises(ModelError, match="position -2 is out of range for a sequence of length 1"):
        imported(
            parse(
                "(float x) => (float y) <int64 p = {-2}> { s = SequenceConstruct (x) y = SequenceAt (s, p) }"
            )
        )


def test_lists_go_in_and_come_out():
    items = [numbers(1, 2), numbers(0, 2), numbers(5, 2)]
    agrees(parse(EDITS), *({"s": items, "x": numbers(2, 2), "at": np.array(at)} for at in (0, 3, -2)))


def test_bad_lists_and_positions_are_errors():
    feeds = {"s": [], "x": numbers(2, 2), "at": np.array(0)}
    with tensmith.compile(parse(EDITS)) as program:
        assert [info.kind for info in program.inputs] == ["sequence", "tensor", "tensor"]
        for change, message in (
            ({"at": np.array(1)}, "position 1 is out of range"),
            ({"s": None}, "must be a list"),
            ({"s": [numbers(2, 3)]}, r"'s\[0\]' has shape \(2, 3\)"),
        ):
            with pytest.raises(InputError, match=message):
                program.run(feeds | change)
        assert program.run(feeds)[0] == []


def test_a_loop_fills_a_sequence_and_leaves_an_earlier_one_alone():
    model = parse("""(int64 m, float[n] x) => (float[?, n] y, seq(float[n]) one, seq(float[n]) other) {
        empty = SequenceEmpty ()
        s = Loop (m, "", empty) <body = b (int64 i, bool c, seq(float[n]) t) => (bool go, seq(float[n]) u) {
            go = Identity (c)
            k = Cast <to = 1> (i)
            scaled = Mul (x, k)
            u = SequenceInsert (t, scaled) }>
        negated = Neg (x)
        one = SequenceInsert (s, x)
        other = SequenceInsert (s, negated)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (s) }""")
    agrees(model, *({"m": np.array(m), "x": numbers(11)} for m in (1, 2, 9)))


def test_parts_of_any_number_are_mapped():
    model = parse("""(float[n] x, int64[k] lengths) => (seq(float[?]) y) {
        s = SplitToSequence (x, lengths)
        y = SequenceMap (s) <body = b (float[?] v) => (float[?] w) { w = Softmax (v) }> }""")
    agrees(model, *({"x": numbers(7), "lengths": np.array(lengths)} for lengths in ([7], [1, 4, 2])))


def test_an_optional_may_be_none_or_left_out():
    model = parse("""(optional(float[?]) o, float[n] x) => (float[?] y, optional(float[?]) same) {
        same = Identity (o)
        has = OptionalHasElement (o)
        y = If (has) <then_branch = a () => (float[?] r) { r = OptionalGetElement (o) },
            else_branch = b () => (float[?] r) { r = Neg (x) }> }""")
    x, given = numbers(2), numbers(3)
    with tensmith.compile(model) as program:
        np.testing.assert_equal(program.run({"x": x, "o": given}), [given, given])
        np.testing.assert_equal(program.run({"x": x, "o": None}), [-x, None])
        np.testing.assert_equal(program.run({"x": x}), [-x, None])


def test_reading_an_empty_optional_is_an_error():
    model = parse("(optional(float[2]) o) => (float[2] y) { y = OptionalGetElement (o) }")
    with tensmith.compile(model) as program, pytest.raises(InputError, match="the optional is empty"):
        program.run({"o": None})


def test_a_long_split_is_a_loop():
    model = parse("(float[1000000000] x) => (seq(float[1]) s) { s = SplitToSequence (x) }")
    assert len(imported(model).nodes) < 50
