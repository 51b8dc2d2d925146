import gc
import sys

import numpy as np
import pytest

import tensmith
from tensmith import lang
from tensmith.lang import const, create_executor, debug, for_loop, function, if_, let, var

x = var("x", shape=(), dtype="int32")


def test_a_value_passes_through_and_is_reported_once(run):
    for expression, given, expected in ((x, 1, 1), (x + x * x, 2, 6)):
        states = []
        assert run(debug(expression, states.append), {x: const(given, "int32")}).numpy() == expected
        assert [(state.value.numpy(), state.current_expr is expression) for state in states] == [
            (expected, True)
        ]


def test_it_is_never_folded_merged_or_dropped_and_keeps_its_order(run):
    seen = []

    def note(state):
        seen.append(int(state.value))

    one = const(1, "int32")
    shared = debug(x, note)
    body = debug(one, note) + debug(one, note) + shared * shared * 0 + if_(x > 9, debug(x + 1, note), 0)
    program = let(var("unused", (), "int32"), debug(x * 10, note), body)
    assert run(program, {x: 2}) == 2
    assert run(program, {x: 10}) == 13
    assert seen == [20, 2, 1, 1, 100, 10, 1, 1, 11]


def test_a_loop_reports_each_step_but_not_what_came_before_it(run):
    seen = []
    before = debug(x * 100, seen.append)
    assert run(for_loop(x, lambda i, total: total + debug(i, seen.append) + before, x), {x: 3}) == 906
    assert [int(state.value) for state in seen] == [300, 0, 1, 2]


def test_the_stack_has_each_frames_variables(kind):
    module, states = lang.Module(), []
    down = module.declare("down", [x], x)
    module["down"] = function(
        [x], if_(x == 0, debug(x, states.append), let("less", x - 1, lambda v: down(v)))
    )
    y = var("y", (), "int32")
    with create_executor(kind, module) as executor:
        executor.evaluate(function([y], down(x + y), name="inner")(1), {x: 1})
    frames = [(frame.function, {k: int(v) for k, v in frame.variables.items()}) for frame in states[0].stack]
    assert frames == [
        ("main", {"x": 1}),
        ("inner", {"x": 1, "y": 1}),
        ("down", {"x": 2, "less": 1}),
        ("down", {"x": 1, "less": 0}),
        ("down", {"x": 0}),
    ]


def test_a_callback_cannot_change_the_program_and_may_call_it(run):
    def meddle(state):
        if state.value.numpy() == 2:
            inner.append(int(double(5)))
        state.value.numpy()[...] = 0

    inner, double = [], run(function([x], debug(x, meddle) * 2))
    assert (double(np.int32(2)), inner) == (4, [10])


def test_with_no_function_it_opens_the_debugger(run, monkeypatch, capsys):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(sys._getframe(1).f_locals["value"]))
    assert run(debug(x + 1), {x: 1}) == seen[0] == 2
    assert "test_debugging.py" in capsys.readouterr().out


def test_an_exception_reaches_the_caller_and_leaks_nothing(kind):
    def refuse(state):
        if int(state.value) == 3:
            raise StopIteration("three")  # the one exception that a generator would change

    before = tensmith.live_resources()
    gc.disable()
    try:
        with create_executor(kind) as executor:
            count = executor.evaluate(function([x], for_loop(x, lambda i, n: n + debug(i, refuse), x)))
            with pytest.raises(StopIteration, match="three"):
                count(5)
            assert count(3) == 6
        assert tensmith.live_resources() == before
    finally:
        gc.enable()


def test_a_model_calls_back_but_cannot_be_saved(tmp_path):
    seen = []
    with tensmith.compile(function([x], debug(x + 1, seen.append) * 2)) as model:
        assert model.run({"x": 1}) == [4] and len(seen) == 1
        with pytest.raises(tensmith.UnsupportedError, match=r"debug at test_debugging\.py:\d+"):
            model.save(tmp_path / "model.tsm")
    assert not list(tmp_path.iterdir())
