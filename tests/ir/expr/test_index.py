import itertools
import random

import numpy as np
import pytest

from tensmith.ir.expr.index import flatten, reindex, unflatten
from tensmith.ir.expr.size import atom_of, product, symbol, variable
from tests.ir.expr.random_sizes import Scope, value_of

m, n = symbol("m"), symbol("n")


def regroup(rng, factors):
    """A shape with the product of `factors` as its element count."""
    cuts = sorted(rng.choices(range(len(factors) + 1), k=rng.randint(0, 3)))
    shuffled = rng.sample(factors, len(factors))
    return [product(shuffled[a:b]) for a, b in itertools.pairwise([0, *cuts, len(factors)])]


@pytest.mark.parametrize("seed", range(8))
def test_chains_of_reshapes_and_transposes_agree_with_numpy(seed):
    rng = random.Random(seed)
    for _ in range(25):
        factors = rng.choices((2, 2, 3, 4, m, n, n + 1, (n + 1) // 2), k=rng.randint(1, 4))
        sizes = {atom_of(m): rng.randint(1, 4), atom_of(n): rng.randint(1, 5)}
        shapes = [regroup(rng, factors) for _ in range(rng.randint(1, 3))]
        orders = [rng.sample(range(len(shape)), len(shape)) for shape in shapes]
        expected = np.arange(value_of(product(factors), sizes))
        for shape, order in zip(shapes, orders):
            expected = expected.reshape([value_of(extent, sizes) for extent in shape]).transpose(order)

        axes = [variable("i", shapes[-1][axis]) for axis in orders[-1]]
        offset = flatten(axes, [shapes[-1][axis] for axis in orders[-1]])
        for shape, order in zip(shapes[::-1], orders[::-1]):
            index = unflatten(offset, [shape[axis] for axis in order])
            offset = flatten([index[axis] for axis in np.argsort(order)], shape)

        for _ in range(8):
            position = [rng.choice((extent - 1, rng.randrange(extent))) for extent in expected.shape]
            point = sizes | dict(zip(map(atom_of, axes), position))
            assert value_of(offset, point) == expected[tuple(position)], (shapes, orders)


def test_a_reshape_keeps_each_element_at_its_offset():
    rng = random.Random(0)
    for _ in range(200):
        factors = rng.choices((1, 2, 3, m, n, n + 1), k=rng.randint(1, 5))
        sizes = {atom_of(m): rng.randint(1, 4), atom_of(n): rng.randint(1, 5)}
        shapes = regroup(rng, factors), regroup(rng, factors)
        old, new = ([value_of(extent, sizes) for extent in shape] for shape in shapes)
        position = list(map(rng.randrange, old))
        moved = [value_of(each, sizes) for each in reindex(position, *shapes)]
        assert moved == list(np.unravel_index(np.ravel_multi_index(position, old), new)), shapes


def test_an_axis_that_a_reshape_keeps_is_not_divided_out():
    row, channel = variable("row"), variable("channel", 16)
    assert reindex((row + 1, channel), (2 * m * n, 16), (m, 2, n, 16))[-1] == channel


@pytest.mark.parametrize("seed", range(4))
def test_flattening_any_index_is_plain_arithmetic(seed):
    scope = Scope(seed)
    for _ in range(60):
        whole, extent = scope.sample(2), scope.exact(scope.random.choice((2, 4, m, n, 2 * m)))
        row, column = (
            scope.random.choice((whole.apply("//", extent), scope.sample(2))),
            whole.apply("%", extent),
        )
        offset = flatten((row.size, column.size), (n, extent.size))
        assert scope.exact(offset).values == row.apply("*", extent).apply("+", column).values


@pytest.mark.parametrize("shape", [(6, 4), (2, 3, 4), (m, n), (m, 1, n, 8), (m, 12, n, 32)], ids=str)
def test_reshaping_contiguous_data_leaves_no_division(shape):
    offset = variable("offset", product(shape))
    assert flatten(unflatten(offset, shape), shape) == offset
    index = tuple(0 if extent == 1 else variable("i", extent) for extent in shape)
    assert unflatten(flatten(index, shape), shape) == index


def test_scalars_and_empty_tensors_have_indices_too():
    assert (flatten((), ()), unflatten(0, ())) == (0, ())
    assert unflatten(variable("i", 0), (3, 0, n)) == (0, 0, 0)
