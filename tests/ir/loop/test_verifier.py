"""What the verifier refuses. It also sees, and must accept, every function that the tests run."""

import pytest

from tensmith.base.dtypes import float32, int32, int64, pointer
from tensmith.ir.expr.scalar import Expr, Temp, expr, iota, primitive, select, shuffle
from tensmith.ir.expr.size import symbol
from tensmith.ir.loop import nodes
from tensmith.ir.loop.builder import Builder
from tests.ir.loop.verifier import InvalidLoopIR, verify


def temp_after_its_branch(b, data):
    with b.if_(data[0] < 0):
        doubled = data[1] * 2
        data[1] = doubled
    data[0] = doubled


def variable_after_its_loop(b, data):
    with b.loop(4) as i:
        data[i] = 0
    data[i // 2] = 0


def unbound_symbol_in_a_range(b, data):
    with b.loop(symbol("n")):
        b.pause()


def symbol_bound_twice(b, data):
    b.bind(symbol("n"), 1)
    b.bind(symbol("n"), 2)


def vector_condition(b, data):
    with b.if_(data.load(0, 4) < 0):
        b.pause()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (temp_after_its_branch, r"line 6, `store.*`: t is not in scope"),
        (variable_after_its_loop, r"`store.*`: i is not in scope"),
        (unbound_symbol_in_a_range, r"`for i in range\(n\):`: n is not in scope"),
        (symbol_bound_twice, r"`n = 2`: n already has a value"),
        (vector_condition, r"`if .*the condition is boolx4, but must be bool"),
        (lambda b, data: b.break_(), "`break`: there is no loop to leave"),
        (lambda b, data: b.return_(0), "returns nothing"),
        (lambda b, data: b.index(data[0]), "the value is float32, but must be int64"),
        (lambda b, data: b.array(expr(8), int32)[0], "the address is int64, but must be pointer"),
        (lambda b, data: data.load(iota(4), 8), "is pointerx4, but must be pointer or pointerx8"),
        (lambda b, data: data.store(iota(4), 0), "the address is pointerx4"),
        (lambda b, data: data.load(0, 8, iota(4) < 2), "the mask is boolx4, but must be boolx8"),
        (lambda b, data: data.load(0, 4, iota(4)), "the mask is int64x4"),
        (lambda b, data: data.load(0, 4, 5), "the mask must be 0 to 4"),
        (lambda b, data: data.load(0, ordering="release"), "cannot be release"),
        (lambda b, data: data.load(0, 4, ordering="acquire"), "one unmasked scalar"),
        (lambda b, data: data.atomic("add", 0, 1, "seq_cst"), "cannot take float32"),
        (lambda b, data: data.view(int32).atomic("compare_exchange", 0, 1, "seq_cst"), "`expected`"),
        (lambda b, data: b.prefetch(data.base, 3), "must be 1 or 2"),
        (lambda b, data: b.call(expr(0), []), "the address is int64"),
        (lambda b, data: b.allocate(int32, symbol("n")), "must be a constant"),
        (lambda b, data: b.emit(nodes.Let(Temp("t", int64), data[0])), "the value is float32"),
        (lambda b, data: b.let(data[0] % 2), "rem does not take float32"),
        (lambda b, data: b.let(primitive("exp", 1)), "exp does not take int64"),
        (lambda b, data: b.let(primitive("gamma", data[0])), "no operation called gamma"),
        (lambda b, data: b.let(select(data[0], 1, 2)), "the condition of select is float32"),
        (lambda b, data: b.let(shuffle([0, 4], iota(4))), "shuffle has only 4 lanes"),
        (lambda b, data: b.let(Expr(float32)), "Expr is not part of the loop IR"),
    ],
)
def test_a_broken_rule_is_reported_with_its_statement(build, message):
    b = Builder("kernel")
    build(b, b.array(b.parameter("data", pointer), float32))
    with pytest.raises(InvalidLoopIR, match=message):
        verify(b.finish())


@pytest.mark.parametrize(
    ("result", "message"),
    [(None, "returns int32"), (expr(0), "is int64, but must be int32"), (0, "can end without returning")],
)
def test_every_path_must_return_the_declared_type(result, message):
    b = Builder("kernel", int32)
    with b.if_(b.parameter("x", int32) < 0):
        b.return_(result)
    with pytest.raises(InvalidLoopIR, match=message):
        verify(b.finish())
