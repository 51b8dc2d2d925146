"""Random schedules, run with a guard page behind every buffer and garbage in all unwritten memory."""

import pytest

from tensmith.te.building import _graph, program_of
from tests.compiler.harness import TARGETS, assert_close, run_program
from tests.te.random_schedules import random_case


@pytest.mark.parametrize("seed", [*range(24), 218])
def test_a_schedule_never_changes_the_result(seed):
    schedule, inputs, oracle, cases = random_case(seed)
    target = TARGETS[seed // 4 % len(TARGETS)]
    program = program_of(schedule, _graph(schedule, [tensor._node for tensor in inputs]), target)
    for arrays, (actual,) in zip(cases, run_program(program, cases, target), strict=True):
        assert_close(actual, oracle(*(array.astype("float64") for array in arrays)))
