import json
from pathlib import Path

import numpy as np
import pytest

from tensmith import InputError, UnsupportedError
from tensmith.collectives import Algorithm, dsl
from tensmith.collectives.defaults import DEFAULTS
from tests.collectives.ranks import always, on_ranks

SAMPLE = Path(__file__).with_name("samples") / "plan-1.json"


def test_plans_survive_saving(tmp_path):
    for algorithm in DEFAULTS:
        plan = algorithm.verify(3)
        plan.save(tmp_path / "plan.json")
        assert dsl.Plan.load(tmp_path / "plan.json") == plan


def test_a_stored_plan_of_version_1_runs():
    def body(c):
        values = np.arange(1000) * (c.rank + 1)
        c.allreduce(values, values)
        assert np.array_equal(values, np.arange(1000) * 3) and c.last_algorithm == "stored"

    on_ranks(2, body, always(Algorithm.from_plan(dsl.Plan.load(SAMPLE))))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"version": 2}, UnsupportedError, "version 2"),
        ({"format": "other"}, InputError, "its format is 'other'"),
        ({"collective": "sort"}, InputError, "'sort' is not a collective"),
        ({"chunks": 0}, InputError, "chunks must be"),
        ({"ranks": []}, InputError, "workers must be"),
        ({"ranks": 3}, InputError, "not a plan"),
        ({"ranks": [[{"op": "jump"}]]}, InputError, "is not a step"),
        (
            {"ranks": [[{"op": "copy", "to": [0, "heap", 0], "from": [[0, "input", 0]]}]]},
            InputError,
            "a chunk",
        ),
        ({"chunks": 3}, dsl.VerificationError, r"nothing writes rank 0's output\[2\]"),
    ],
)
def test_a_damaged_plan_is_refused(change, error, words):
    with pytest.raises(error, match=words):
        Algorithm.from_plan(dsl.Plan.from_json(json.dumps(json.loads(SAMPLE.read_text()) | change)))


@pytest.mark.parametrize(
    "describe",
    [
        lambda ranks: ranks[0].signal(1),
        lambda ranks: ranks[0].copy(ranks[0].output, ranks[0].input[0]),
        lambda ranks: ranks[0].reduce(ranks[0].output[0], ranks[0].input[0]),
        lambda ranks: ranks[0].reduce(ranks[0].output[0], ranks[0].input),
        lambda ranks: ranks[0].input[0:2],
    ],
)
def test_a_slip_in_the_language_is_an_input_error(describe):
    with pytest.raises(InputError, match=r"expected|takes"):
        dsl.algorithm("allreduce")(describe).verify(2)
