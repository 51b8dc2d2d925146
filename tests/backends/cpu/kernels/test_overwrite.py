import numpy as np
import pytest

from tensmith.ops.elementwise import add, neg
from tensmith.ops.movement import flip, sliced
from tensmith.ops.overwriting import overwrite, overwrite_at
from tests.compiler.harness import HOST_TARGETS, call_names, check, normal, on_targets, tensor


def laid_over(x, update, starts, axis):
    result = x.copy()
    for row, new, start in zip(result, update, np.broadcast_to(starts, len(x))):
        places = (start + np.arange(update.shape[axis])) % x.shape[axis]
        np.moveaxis(row, axis - 1, 0)[places] = np.moveaxis(new, axis - 1, 0)
    return result


@on_targets
@pytest.mark.parametrize(("axis", "wraps"), [(1, False), (2, False), (2, True)])
def test_each_row_has_its_own_start(target, axis, wraps):
    shape = ["n", "a", "b"]
    x, starts = tensor("x", *shape), tensor("starts", "n", dtype="int64")
    update = tensor("update", *shape[:axis], "count", *shape[axis + 1 :])
    cases = []
    for count in (0, 1, 17, 37):
        positions = np.array([-40, 36, 75] if wraps else [0, 37 - count, (37 - count) // 2])
        cases.append([normal(3, 37, 37), normal(3, *((count, 37) if axis == 1 else (37, count))), positions])
    result = overwrite_at(x, neg(update), starts, axis, wraps)
    check([x, update, starts], result, lambda x, u, s: laid_over(x, -u, s, axis), cases, target)


@on_targets
def test_the_rows_can_be_the_vectorised_axis(target):
    x, update, starts = tensor("x", "n", 5), tensor("update", "n", 1), tensor("starts", "n", dtype="int64")
    cases = [[normal(n, 5), normal(n, 1), np.arange(n) % 5] for n in (1, 19)]
    result = overwrite_at(x, update, starts, 1)
    check([x, update, starts], result, lambda *arrays: laid_over(*arrays, 1), cases, target)


def test_a_dead_temporary_is_updated_where_it_lies():
    x, update = tensor("x", 4, 40), tensor("update", 4, 9)
    first = overwrite(neg(x), neg(update), axis=1, start=3)
    result = overwrite(first, update, axis=1, start=10)

    def oracle(x, update):
        return laid_over(laid_over(-x, -update, 3, 1), update, 10, 1)

    names = check([x, update], result, oracle, [[normal(4, 40), normal(4, 9)]], HOST_TARGETS[-1])
    assert names == ["neg", "neg_overwrite", "overwrite"]


def test_an_update_that_reads_the_old_value_is_computed_first():
    x = tensor("x", 2, 90)
    old = neg(x)
    result = overwrite(old, sliced(flip(old, [1]), 1, 5, 80), axis=1, start=2)

    def oracle(x):
        return laid_over(-x, -x[:, ::-1][:, 5:85], 2, 1)

    assert "copy" not in check([x], result, oracle, [[normal(2, 90)]], HOST_TARGETS[-1])


def test_the_old_value_survives_for_a_later_reader_of_a_view():
    x, update = tensor("x", 4, 40), tensor("update", 4, 9)
    old = neg(x)
    result = add(overwrite(old, update, axis=1, start=3), flip(old, [1]))

    def oracle(x, update):
        return laid_over(-x, update, 3, 1) - x[:, ::-1]

    assert "copy" in check([x, update], result, oracle, [[normal(4, 40), normal(4, 9)]], HOST_TARGETS[-1])


def test_readers_of_the_old_value_go_first_if_they_can():
    x, update = tensor("x", 4, 40), tensor("update", 4, 9)
    old = neg(x)
    outputs = overwrite(old, update, axis=1, start=3), add(old, old)
    assert call_names([x, update], *outputs) == ["neg", "add", "overwrite"]
