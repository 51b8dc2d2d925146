import pytest

from tensmith.base.dtypes import boolean, float16, float32, float64, int32, int64, pointer, uint8
from tensmith.ir.expr.scalar import (
    Const,
    Temp,
    advance,
    bitcast,
    cast,
    expr,
    in_range,
    less,
    operands_first,
    select,
    size_of,
    splat,
    with_arguments,
)
from tensmith.ir.expr.size import symbol, variable

x, vector, flag = Temp("x", float32), Temp("vector", float32, 4), Temp("flag", boolean)


def test_numbers_and_scalars_take_the_type_and_lanes_beside_them():
    assert [(part.dtype, part.lanes) for part in (2 * vector).arguments] == [(float32, 4)] * 2
    assert ((x < vector).dtype, (x < vector).lanes) == (boolean, 4)
    assert select(vector < 0, x, 1).lanes == 4
    assert (x * symbol("n")).dtype is float32


def test_constants_are_rounded_to_their_type():
    assert Const(0.1, float32).value == 0.10000000149011612
    assert Const(1e300, float32).value == float("inf")
    assert cast(Const(3, int32), float64).value == 3.0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: x + Temp("y", float64), "differ in type"),
        (lambda: vector + Temp("y", float32, 8), "4 and 8 lanes"),
        (lambda: Temp("y", float16) + 1, "cast to float32"),
        (lambda: bitcast(x, int64), "cannot reinterpret"),
        (lambda: bitcast(flag, uint8), "cannot reinterpret"),
        (lambda: bool(flag), "no truth value"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse()


def test_comparisons_of_sizes_fold_only_when_they_are_certain():
    n = symbol("n")
    i = variable("i", n)
    assert in_range(i, n).value is True
    assert less(n, i + 1).value is False
    assert (expr(n) <= i).value is False
    assert not isinstance(in_range(i + 1, n), Const)
    assert not isinstance(in_range(i - 1, n), Const)


def test_known_conditions_fold():
    yes, no = Const(True, boolean), Const(False, boolean)
    assert (flag & yes, flag & no, flag | yes, no | flag) == (flag, no, yes, flag)
    assert select(no, 1, x) is x


def test_only_lossless_casts_cancel():
    half = Temp("half", float16)
    assert cast(cast(half, float32), float16) is half
    assert cast(cast(x, float16), float32) is not x


def test_sizes_can_be_recovered():
    n = symbol("n")
    assert [size_of(value) for value in (expr(n), expr(3), splat(expr(3), 4), x)] == [n, 3, None, None]


def test_a_vector_of_offsets_gives_a_vector_of_addresses():
    base = Temp("base", pointer)
    assert advance(base, 0, 4) is base
    assert advance(base, Temp("offsets", int64, 8), 4).lanes == 8


def test_an_operation_can_be_widened():
    assert with_arguments(x + 1, [vector, expr(1, float32)]).lanes == 4
    assert with_arguments(cast(x, int32), [vector]).dtype is int32


def test_a_walk_gives_each_part_once_after_its_operands():
    square = x * x
    total = square + square
    assert list(operands_first([total, square])) == [x, square, total]
    assert list(operands_first([total], known={square})) == [total]
