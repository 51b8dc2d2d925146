"""Small cases of kinds that other engines have got wrong. Each states the rule at stake."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.frontend.onnx.models import assert_same, compiled, folded, with_constants

LINES = Path(__file__).with_name("known_pitfalls.jsonl").read_text().splitlines()
CASES = {case["name"]: case for case in map(json.loads, LINES)}


def array(tensor):
    values = [float(value) if isinstance(value, str) else value for value in tensor["values"]]
    return np.array(values, tensor["dtype"]).reshape(tensor["shape"])


def as_constants(model, feeds):
    return folded(model, feeds) or compiled(with_constants(model, feeds), feeds)


@pytest.mark.parametrize("run", [compiled, as_constants])
@pytest.mark.parametrize("name", CASES)
def test_the_rule_holds(name, run):
    case = CASES[name]
    feeds = {name: array(tensor) for name, tensor in case["inputs"].items()}
    assert_same(run(onnx.parser.parse_model(case["model"]), feeds), list(map(array, case["outputs"])))
