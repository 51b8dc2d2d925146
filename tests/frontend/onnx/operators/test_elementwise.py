"""Arithmetic, comparisons and casts agree with ONNX Runtime."""

import numpy as np
import pytest

from tests.frontend.onnx.models import assert_same, compiled, folded
from tests.frontend.onnx.operators.oracle import check, model_of

CASES = {
    "broadcast both ways": (7, "float[N,1,K] a, float[M,1] p", "s = Sub(a, p) y = Div(s, p)"),
    "different symbols that broadcast": (
        13,
        "float[N,1] a, float[1,M] b, float c",
        "y = Sum(a, b, c) ymean = Mean(a, b) ymin = Min(a, b, c)",
    ),
    "comparisons": (
        16,
        "int32[N,M] a, int32[M] b",
        "y = Greater(a, b) yle = LessOrEqual(a, b) e = Equal(a, b) yne = Not(e)",
    ),
    "logic": (
        9,
        "bool[N,M] a, bool[M] b, float[N,1] x, float z",
        "o = Or(a, b) c = Xor(o, b) y = Where(c, x, z)",
    ),
    "integer division": (
        13,
        "int64[N,M] a, int64[M] p",
        "n = Neg(p) y = Div(a, n) ymod = Mod(a, n) yrem = Mod <fmod = 1> (a, p)",
    ),
    "float to an integer power": (12, "float[N,M] x, int64[M] i", "y = Pow(x, i)"),
    "integer to an integer power": (15, "int64[N,M] x", "y = Pow(x, three)", "int32 three = {3}"),
    "integer to a float power": (15, "int32[M] p", "y = Pow(p, half)", "float half = {0.5}"),
    "float to a double power": (15, "float[M] p, double[N,1] e", "y = Pow(p, e)"),
    "casts": (9, "float[M] x", "y = Cast <to = 6> (x) ybool = Cast <to = 9> (y) yhalf = Cast <to = 10> (x)"),
    "sign of integers": (13, "int32[M] x, uint8[M] u", "y = Sign(x) yu = Sign(u)"),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    check(*CASES[name])


both_ways = pytest.mark.parametrize("run", [compiled, folded])


@both_ways
def test_float_remainders_are_exact_however_large_the_quotient(run):
    a, b = np.random.default_rng(0).integers(0, 2**32, (2, 5000), np.uint32).view(np.float32)
    model = model_of(28, "float[5000] a, float[5000] b", "y = Mod <fmod = 1> (a, b) yfloor = Mod(a, b)")
    with np.errstate(all="ignore"):
        assert_same(run(model, {"a": a, "b": b}), [np.fmod(a, b), np.mod(a, b)], rtol=0, atol=0)


@both_ways
def test_integer_powers_are_exact(run):
    pairs = [(3, 39), (-2, 63), (0, 0), (-1, 2**40 + 1), (-1, -4), (1, -3), (2, -1), (0, 100)]
    a, b = np.array(pairs).T
    (result,) = run(model_of(15, "int64[8] a, int64[8] b", "y = Pow(a, b)"), {"a": a, "b": b})
    assert result.tolist() == [3**39, -(2**63), 1, -1, 1, 1, 0, 0]


@both_ways
def test_a_large_odd_exponent_stays_odd(run):
    feeds = {"a": np.float32([-1]), "b": np.int32([2**24 + 1])}
    assert run(model_of(15, "float[1] a, int32[1] b", "y = Pow(a, b)"), feeds)[0].tolist() == [-1]


@both_ways
def test_composed_functions_are_accurate_from_tiny_to_huge(run):
    functions = {
        "Expm1": np.expm1,
        "Log1p": np.log1p,
        "Sinh": np.sinh,
        "Cosh": np.cosh,
        "Asinh": np.arcsinh,
        "Acosh": np.arccosh,
        "Atanh": np.arctanh,
        "Softplus": lambda x: np.logaddexp(0, x),
    }
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 500), [0, 0.9999, 1, 1.0001, 89, np.inf, np.nan]])
    x = np.float32([*sizes, *-sizes])
    model = model_of(29, f"float[{x.size}] x", " ".join(f"y{name} = {name}(x)" for name in functions))
    with np.errstate(all="ignore"):
        expected = [np.float32(function(np.float64(x))) for function in functions.values()]
    assert_same(run(model, {"x": x}), expected, rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_inverse_trigonometry_is_within_six_ulp(name, dtype):
    sizes = np.concatenate([np.geomspace(1e-38, 1e38, 5000), np.linspace(0, 1, 5000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    results = compiled(model_of(22, f"{name}[N] x", "y1 = Atan(x)  y2 = Asin(x)  y3 = Acos(x)"), {"x": x})
    with np.errstate(invalid="ignore"):
        expected = [function(x.astype(float)).astype(dtype) for function in (np.arctan, np.arcsin, np.arccos)]
    assert_same(results, expected, rtol=6 * np.finfo(dtype).eps, atol=0)


def test_the_remainder_of_float64_is_exact():
    values = np.array([1e308, -7.5, 3.0, 5e-324, 1e-310, 0, np.inf, np.nan])
    model = model_of(13, "double[N,1] a, double[N] b", "y = Mod<fmod=1>(a, b)")
    with np.errstate(invalid="ignore"):
        expected = np.fmod(values[:, None], values)
    assert_same(compiled(model, {"a": values[:, None], "b": values}), [expected], rtol=0, atol=0)
