"""Random programs, each built together with the NumPy function that it should equal."""

import itertools
import operator
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensmith import lang


class Generator:
    """Each value is an int64 vector of any length, as a pair: an expression, and a function of bindings."""

    def __init__(self, seed):
        self.random, self.serials = random.Random(seed), itertools.count()

    def variable(self):
        name = f"v{next(self.serials)}"
        return name, lang.var(name, (self.random.choice([None, name]),), "int64")

    def value(self, scope, depth):
        if depth == 0:
            return self.random.choice(scope[-4:])
        forms = (self.arithmetic, self.rearranged, self.branch, self.loop, self.let, self.closure)
        scope.append(self.random.choice(forms)(scope, depth - 1))  # for later values to share
        return scope[-1]

    def arithmetic(self, scope, depth):
        (a, f), (b, g) = self.value(scope, depth), self.value(scope, depth)
        apply = self.random.choice([operator.add, operator.sub, operator.mul])

        def both(a, b):
            return apply(a, b.sum() + b.shape[0]) % 17 - 8

        return both(a, b), lambda env: both(f(env), g(env))

    def rearranged(self, scope, depth):
        a, f = self.value(scope, depth)
        change = self.random.choice(
            [
                lambda m, x: x[x % 3 != 0],
                lambda m, x: m.unique(x),
                lambda m, x: m.concatenate([x[::-2], x[1:]]),
                lambda m, x: m.cumsum(x),
                lambda m, x: m.arange(x.sum() % 5) - x.shape[0],
            ]
        )
        return change(lang, a), lambda env: change(np, f(env))

    def branch(self, scope, depth):
        (c, test), (a, f), (b, g) = self.value(scope, 0), self.value(scope, depth), self.value(scope, depth)
        return lang.if_(c.sum() % 2 == 0, a, b), lambda env: (g if test(env).sum() % 2 else f)(env)

    def loop(self, scope, depth):
        (first, start), (name, state) = self.value(scope, 0), self.variable()
        body, step = self.value([*scope, (state, lambda env: env[name])], depth)

        def run(env):
            value = start(env)
            for i in range(len(value) % 3):
                value = step({**env, name: value}) + i
            return value

        return lang.for_loop(first.shape[0] % 3, lambda i, now: lang.let(state, now, body) + i, first), run

    def let(self, scope, depth):
        (a, f), (name, variable) = self.value(scope, depth), self.variable()
        body, g = self.value([*scope, (variable, lambda env: env[name])], depth)
        return lang.let(variable, a, body), lambda env: g({**env, name: f(env)})

    def closure(self, scope, depth):
        (a, f), (b, g), (name, variable) = self.value(scope, 0), self.value(scope, 0), self.variable()
        body, h = self.value([*scope, (variable, lambda env: env[name])], depth)
        function = lang.function([variable], body)
        calls = lang.concatenate([function(a), function(b)])
        return calls, lambda env: np.concatenate([h({**env, name: each(env)}) for each in (f, g)])


@pytest.mark.parametrize("seed", range(6))
def test_both_executors_agree_with_numpy(executors, seed):
    x, y = lang.var("x", ("n",), "int64"), lang.var("y", ("m",), "int64")
    body, expected = Generator(seed).value([(x, lambda env: env["x"]), (y, lambda env: env["y"])], 3)
    numbers = np.random.default_rng(seed)
    for executor in executors.values():
        with executor.evaluate(lang.function([x, y], body)) as function:
            for counts in ((5, 8), (1, 0), (0, 2), (19, 4)):
                env = {name: numbers.integers(-9, 9, count) for name, count in zip("xy", counts)}
                assert_array_equal(function(*env.values()).numpy(), expected(env), str(body), strict=True)
