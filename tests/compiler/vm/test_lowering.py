import random
from itertools import pairwise

import numpy as np
import pytest

from tensmith.base.dtypes import float32, int64, uint8
from tensmith.base.errors import InputError, UnsupportedError
from tensmith.compiler.vm.program import Buffer, Program
from tensmith.ir.expr.size import OPERATORS, Size, atom_of, minimum, substitute
from tests.runtime.programs import ADD, REPORT_SIZES, M, N, call, load

# It has no elements, so its other sizes cost no memory.
SIZES = Buffer("input", "sizes", uint8, (0, N, M))


def feed(n: int, m: int) -> dict[str, np.ndarray]:
    return {"sizes": np.empty((0, n, m), np.uint8)}


def reporting(sizes: list[Size]) -> Program:
    result = Buffer("output", "values", int64, (len(sizes),))
    return Program((SIZES,), (result,), (call(REPORT_SIZES, result, sizes=tuple(sizes)),), ())


def with_tensor(role: str, shape: tuple[Size, ...]) -> Program:
    big, result = Buffer(role, "big", float32, shape), Buffer("output", "small", float32, (1,))
    outputs = (result, big) if role == "output" else (result,)
    return Program((SIZES,), outputs, (call(ADD, big, big, result, tasks=0),), ())


def random_size(choices: random.Random, depth: int) -> Size:
    if depth == 0:
        return choices.choice([N, M, choices.randint(-9, 9)])
    a, b = random_size(choices, depth - 1), random_size(choices, depth - 1)
    operator = choices.choice(["+", "-", "*", *OPERATORS])
    if operator in ("//", "%"):
        b = choices.choice([N + 1, M + 2, choices.randint(1, 9)])
    return (
        OPERATORS[operator](a, b) if operator in OPERATORS else {"+": a + b, "-": a - b, "*": a * b}[operator]
    )


def test_the_vm_computes_sizes_as_python_does():
    choices = random.Random(0)
    sizes = [random_size(choices, 3) for _ in range(200)] + [minimum(N, 2**63 - 1), 2**63 - 1 - N]
    with load(reporting(sizes)) as model:
        for n, m in ((0, 0), (1, 0), (3, 7), (64, 5), (101, 97)):
            expected = [substitute(size, {atom_of(N): n, atom_of(M): m}) for size in sizes]
            assert model.run(feed(n, m))[0].tolist() == expected


def test_a_divisor_of_zero_counts_as_one():
    with load(reporting([N // M, N % M])) as model:
        assert model.run(feed(5, 0))[0].tolist() == [5, 0]


@pytest.mark.parametrize(("size", "largest"), [(N * N, 3037000499), (N + (2**63 - 10), 9)])
def test_overflow_is_found_exactly(size, largest):
    with load(reporting([size])) as model:
        assert model.run(feed(largest, 1))[0].tolist() == [substitute(size, {atom_of(N): largest})]
        with pytest.raises(InputError, match="overflows 64 bits"):
            model.run(feed(largest + 1, 1))


@pytest.mark.parametrize("role", ["temporary", "output"])
def test_a_tensor_that_is_too_large_is_named_and_the_model_lives_on(role):
    with load(with_tensor(role, (N, N, M))) as model:
        with pytest.raises(
            InputError, match=r"'big' of shape \(1048576, 1048576, 64\) \(262,144.0 GiB\) is too"
        ):
            model.run(feed(2**20, 64))
        with pytest.raises(InputError, match=r"'big' of shape \(n, n, m\) is too large.*n = 1099511627776"):
            model.run(feed(2**40, 1))
        assert model.run(feed(2, 2))[0].shape == (1,)


def test_a_static_tensor_beyond_64_bits_is_refused_when_compiling():
    with pytest.raises(UnsupportedError, match=r"tensor 'big' of shape .* is too large"):
        load(with_tensor("temporary", (2**40, 2**40)))


def test_a_long_program_runs():
    x = Buffer("input", "x", float32, (N,))
    values = [
        x,
        *(Buffer("temporary", "t", float32, (N,)) for _ in range(4999)),
        Buffer("output", "y", float32, (N,)),
    ]
    calls = tuple(call(ADD, previous, x, result) for previous, result in pairwise(values))
    with load(Program((x,), (values[-1],), calls, ())) as model:
        assert model.run({"x": [1, 2, 3]})[0].tolist() == [5001, 10002, 15003]
