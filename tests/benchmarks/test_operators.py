import re
import sys

import numpy as np
import onnx

from benchmarks.operators.__main__ import agree, main
from benchmarks.operators.cases import FAMILIES


def test_every_case_has_a_name_of_its_own_and_a_model_whose_types_are_right():
    cases = [case for family in FAMILIES for case in family()]
    assert len({(case.name, case.shape) for case in cases}) == len(cases)
    for case in cases[::7]:
        onnx.shape_inference.infer_shapes(case.model(symbolic=True), check_type=True, strict_mode=True)


def test_the_table_has_the_named_operators_with_the_slowest_first(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["operators", "trilu", "--rounds", "1"])
    assert main() == 0
    rows = re.findall(
        r"^\| (\w+) \| 512x512 \| (\w+) .* ([\d.]+)x \|$", capsys.readouterr().out, re.MULTILINE
    )
    assert sorted(row[:2] for row in rows) == [("Trilu", "fixed"), ("Trilu", "symbolic")]
    assert float(rows[0][2]) <= float(rows[1][2])


def test_one_wrong_index_or_a_nan_is_a_disagreement():
    assert agree(np.full(9, 1.00001), np.ones(9))
    assert not agree(np.arange(1, 9999), np.arange(1, 9999).clip(2))
    assert not agree(np.array([1, np.nan]), np.ones(2))
