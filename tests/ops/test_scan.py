import numpy as np
import pytest

from tensmith.ops.ordering import cumulative
from tests.compiler.harness import HOST_TARGETS, check, normal, tensor


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    ("combiner", "oracle"), [("sum", np.add.accumulate), ("log_sum_exp", np.logaddexp.accumulate)]
)
def test_running_totals_along_any_axis(axis, combiner, oracle):
    x = tensor("x", 3, "m", "n")
    cases = [[normal(3, m, n)] for m in (0, 1, 5) for n in (0, 1, 16, 37)]
    check([x], cumulative(x, axis, combiner), lambda a: oracle(a, axis), cases, HOST_TARGETS[-1])


def test_wide_rows_are_taken_several_lines_at_a_time():
    x = tensor("x", "m", 523)
    cases = [[normal(m, 523)] for m in (0, 1, 7)]
    check([x], cumulative(x, 0, "sum"), lambda a: a.cumsum(0), cases, HOST_TARGETS[0])
