import numpy as np
import pytest

from tensmith.ops.ordering import MOST_INSERTED, argsort
from tests.compiler.harness import HOST_TARGETS, check, normal, tensor


@pytest.mark.parametrize("descending", [False, True])
def test_selection_is_stable_and_takes_nan_as_largest(descending):
    x, counted = tensor("x", 3, "n"), tensor("counted", "k")

    def case(n, k):
        rows = np.round(3 * normal(3, n))
        rows[0, ::7], rows[1] = np.nan, np.sort(rows[1])
        return [rows, normal(k)]

    def oracle(rows, k):
        ranks = np.nan_to_num(rows, nan=np.inf)
        return np.argsort(-ranks if descending else ranks, kind="stable")[:, : len(k)]

    sizes = [
        (0, 0),
        (5, 0),
        (1, 1),
        (15, 15),
        (17, 1),
        (99, 16),
        (1201, MOST_INSERTED),
        (1201, MOST_INSERTED + 1),
    ]
    y = argsort(x, descending=descending, count=counted.shape[0])
    check([x, counted], y, oracle, [case(*each) for each in sizes], HOST_TARGETS[-1], 0)
