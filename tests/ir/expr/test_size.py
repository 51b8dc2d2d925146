"""The size algebra agrees with integer arithmetic. A wrong rule would be a silent access out of bounds."""

import pytest

from tensmith.ir.expr.size import (
    at_most,
    atom_of,
    ceil_div,
    estimate,
    leaves,
    linear_in,
    maximum,
    minimum,
    round_up,
    substitute,
    symbol,
    variable,
)
from tests.ir.expr.random_sizes import Scope, value_of

m, n = symbol("m"), symbol("n")
seeded = pytest.mark.parametrize("seed", range(12))


@seeded
def test_simplification_keeps_the_value(seed):
    scope = Scope(seed)
    for _ in range(150):
        sample = scope.sample(scope.random.randint(1, 4))
        assert scope.exact(sample.size).values == sample.values, sample.source


@seeded
def test_nothing_false_is_proved(seed):
    scope = Scope(seed)
    for _ in range(150):
        a, b = scope.sample(scope.random.randint(1, 3)), scope.sample(scope.random.randint(0, 2))
        for difference in (a, a.apply("-", b)):
            # Each claim is false by just one, at some point.
            assert not at_most(difference.size, max(difference.values) - 1), difference.source
            assert not at_most(min(difference.values) + 1, difference.size), difference.source


@seeded
def test_substitution_keeps_the_value(seed):
    scope = Scope(seed, point_count=6)
    for _ in range(40):
        sample, replacement = scope.sample(3), scope.sample(2)
        free = scope.free
        replaced = substitute(sample.size, {free: replacement.size})
        for point, value, new in zip(scope.points, sample.values, replacement.values):
            known = dict(scope.random.sample(list(point.items()), 3))
            assert substitute(sample.size, point) == value, sample.source
            assert value_of(substitute(sample.size, known), point) == value, sample.source
            assert value_of(replaced, point) == value_of(sample.size, point | {free: new}), sample.source


@seeded
def test_a_linear_split_adds_up_and_is_free_of_its_atom(seed):
    scope = Scope(seed, point_count=1)
    for _ in range(60):
        size, leaf = scope.sample(2).size, scope.random.choice(scope.leaves).size
        if (split := linear_in(size, atom_of(leaf))) is not None:
            assert split[0] * leaf + split[1] == size
            assert atom_of(leaf) not in leaves(split[0]) | leaves(split[1])


def test_sizes_equal_by_algebra_are_equal_and_constants_are_integers():
    assert (m + n) * (m - n) == m * m - n * n
    assert hash(m * n + 1) == hash(1 + symbol("n") * m)
    assert type(m + 3 - m) is int
    assert minimum(m, n) == minimum(n, m)
    assert variable("i", 4) != variable("i", 4)


def test_the_simplifications_that_kernels_rely_on():
    i, lane = variable("i", n), variable("lane", 8)
    assert ((m * n + i) // n, (m * n + i) % n) == (m, i)
    assert (8 * i + lane) // 64 == i // 8
    assert (8 * i + lane) % 64 == i % 8 * 8 + lane
    assert i // 4 // 2 == i // 8
    assert i % 8 % 4 == i % 4
    assert (minimum(i, n), maximum(i, 0)) == (i, i)
    assert round_up(8 * n, 4) == 8 * n


def test_the_bounds_that_kernels_rely_on():
    block, lane = variable("block", n // 8), variable("lane", 8)
    assert at_most(8 * block + lane + 1, n)
    assert at_most(8 * variable("block", ceil_div(n, 8)) + 1, n)
    assert at_most(n, round_up(n, 8))
    assert at_most(variable("i", m) * n + variable("j", n) + 1, m * n)
    assert not at_most(1, n)


def test_a_factor_that_may_be_negative_is_not_cancelled():
    x = variable("x", 0, -9)
    assert atom_of(n * x // (x * x)).right == x * x


def test_a_product_is_not_proved_positive_from_one_factor():
    x = variable("x", 5, -7)
    assert not at_most(0, x * (x + 7))


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="not known at compile time"):
        bool(n)
    with pytest.raises(ZeroDivisionError):
        n // 0


def test_a_divisor_that_turns_out_zero_is_harmless():
    assert substitute(m // n + m % n, {atom_of(m): 0, atom_of(n): 0}) == 0


def test_an_estimate_gives_every_unknown_a_typical_value():
    assert estimate(2 * n + minimum(m, 3), typical=10) == 23


def test_sizes_print_as_python():
    assert repr(2 * m * n - (n + 1) // 2 + 3) == "2*m*n + 3 - ((n + 1) // 2)"
    assert repr(-minimum(n, 4)) == "-min(n, 4)"


def test_a_size_that_can_grow_is_never_guessed_to_be_tiny():
    assert [estimate(size) for size in (n, n // 2, (n - 512) // 160 + 1, n // 64)] == [64, 32, 16, 16]
    assert [estimate(size) for size in (3, minimum(n, 3), minimum(n // 160, 3))] == [3, 3, 3]
    assert estimate(n, 1) == 1
