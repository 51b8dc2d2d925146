"""The special functions against mpmath, and those on a float's parts against NumPy."""

from functools import partial

import mpmath
import numpy as np
import pytest

from tensmith.ops import float_parts, gamma, gaussian
from tensmith.ops.bessel import bessel_i
from tests.compiler.harness import program_of, run_program, tensor
from tests.native import HOST_TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ANY = [-8.6, -2.3, -0.7, -1e-3, 1e-20, 0.2, 0.9, 3.3, 4.7, 6.4, 8.99, 9.01, 17.9, 18.1, 25.5, 80]
UNIT = [1e-30, 1e-8, 1e-3, 0.1, 0.24, 0.26, 0.49, 0.51, 0.7, 0.9, 0.999, 1 - 1e-7]
EDGES = [0, np.inf, np.nan, -1]
inf, nan = np.inf, np.nan
# Each with its oracle, its arguments, and its values at the edges.
FUNCTIONS = {
    "erfc": (gaussian.erfc, mpmath.erfc, ANY, [1, 0, nan]),
    "erfcx": (gaussian.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), ANY, [1, 0, nan]),
    "erfinv": (gaussian.erfinv, mpmath.erfinv, UNIT, [0, nan, nan, -inf]),
    "quantile": (
        gaussian.normal_quantile,
        lambda p: mpmath.erfinv(2 * p - 1) * 2**0.5,
        UNIT,
        [-inf, nan, nan, nan],
    ),
    "log_gamma": (gamma.log_gamma, lambda x: mpmath.loggamma(x).real, ANY, [inf, inf, nan, inf]),
    "digamma": (gamma.digamma, mpmath.digamma, ANY, [-inf, inf, nan, nan]),
    "trigamma": (partial(gamma.polygamma, order=1), partial(mpmath.psi, 1), ANY, [inf, 0, nan, inf]),
    "polygamma": (partial(gamma.polygamma, order=4), partial(mpmath.psi, 4), ANY, [-inf, 0, nan, -inf]),
    "i0": (partial(bessel_i, order=0, scaled=False), partial(mpmath.besseli, 0), ANY, [1]),
    "i1e": (
        partial(bessel_i, order=1, scaled=True),
        lambda x: mpmath.besseli(1, x) / mpmath.exp(abs(x)),
        ANY,
        [0, 0, nan],
    ),
}


def apply(function, *arrays):
    inputs = [tensor(f"x{number}", *x.shape, dtype=x.dtype.name) for number, x in enumerate(arrays)]
    return run_program(program_of(inputs, function(*inputs)), [arrays], HOST_TARGETS[-1])[0][0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1.2e-7), (np.float64, 2e-13)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_functions_are_accurate(name, dtype, tolerance):
    function, oracle, arguments, at_edges = FUNCTIONS[name]
    x = np.array([*arguments, *EDGES[: len(at_edges)]], dtype)
    with mpmath.workdps(50):
        exact = [float(oracle(mpmath.mpf(float(value)))) for value in x[: len(arguments)]]
    np.testing.assert_allclose(apply(function, x), np.array([*exact, *at_edges], dtype), rtol=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_of_a_floats_parts_hold_over_its_whole_range(dtype):
    info = np.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, info.tiny, 0.75, 1, 3, info.max, inf, nan], dtype)
    a, b = (x.ravel() for x in np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2))
    counts = np.resize([-5000, -1074, -150, -1, 0, 127, 1080, 2100, 5000, 7, 276], len(a))
    np.testing.assert_array_equal(apply(float_parts.exponent, a), np.frexp(a)[1])
    np.testing.assert_array_equal(apply(float_parts.ldexp, a, counts), np.ldexp(a, counts))
    np.testing.assert_array_equal(apply(float_parts.next_after, a, b), np.nextafter(a, b))
    np.testing.assert_allclose(apply(float_parts.hypot, a, b), np.hypot(a, b), rtol=info.eps)
