import numpy as np
import pytest

from tensmith.base.dtypes import int64
from tensmith.ir.expr.scalar import expr, splat
from tensmith.ir.expr.size import Operation, atom_of, symbol
from tensmith.ir.expr.size_values import operation_value, size_value
from tests.ir.expr.random_sizes import Scope
from tests.native import HOST_TARGETS, evaluate


def computed(sizes, points, lanes):
    def build(*inputs):
        given = dict(zip(points[0], inputs))

        def value_of(atom):
            return operation_value(atom, value_of) if isinstance(atom, Operation) else given[atom]

        return [splat(expr(size_value(size, value_of), int64), lanes) for size in sizes]

    inputs = [np.array([point[atom] for point in points]) for atom in points[0]]
    return [values.tolist() for values in evaluate(build, *inputs, target=HOST_TARGETS[-1], lanes=lanes)]


@pytest.mark.parametrize("seed", range(6))
def test_generated_code_agrees_with_integer_arithmetic(seed):
    scope = Scope(seed)
    samples = [scope.sample(3) for _ in range(40)]
    results = computed([sample.size for sample in samples], scope.points, lanes=1 + seed % 2)
    for sample, values in zip(samples, results):
        assert values == sample.values, sample.source


def test_a_zero_divisor_does_not_trap():
    m, n = symbol("m"), symbol("n")
    sizes = [m // n, m % n, -m % n, m // (n - m % n)]
    assert computed(sizes, [{atom_of(m): 0, atom_of(n): 0}], lanes=1) == [[0]] * len(sizes)
