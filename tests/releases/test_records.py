"""Tuning records that a release wrote still apply.

A record knows its kernel by a hash of the names of operators, attributes and their classes. One that no
longer matches is ignored without a word, so these tests look at the code.
"""

import json

import pytest

from tests.releases.models import TUNABLE
from tests.releases.samples import artifact_bytes, kept

pytestmark = pytest.mark.filterwarnings("error:.*skipped line")


@pytest.mark.parametrize("path", kept("records/*.jsonl"))
def test_each_record_still_changes_the_code(path, tmp_path):
    case, alone = TUNABLE[path.stem], tmp_path / "record.jsonl"
    default = artifact_bytes(case, tmp_path)
    for line in path.read_text().splitlines():
        alone.write_text(line)
        if artifact_bytes(case, tmp_path, tuning=alone) == default:
            pytest.fail(
                f"This record does nothing. Has its kernel's key or its option's name changed?\n{line}"
            )


@pytest.mark.parametrize("path", kept("records/gemm.jsonl"))
@pytest.mark.parametrize("change", [{"kernel": "0" * 16}, {"choices": {"tile": "unknown"}}])
def test_a_record_that_does_not_apply_leaves_every_byte_as_it_was(path, change, tmp_path):
    """Or a difference would prove nothing."""
    record = json.loads(path.read_text().splitlines()[0]) | change
    (stale := tmp_path / "record.jsonl").write_text(json.dumps(record))
    assert artifact_bytes(TUNABLE["gemm"], tmp_path, stale) == artifact_bytes(TUNABLE["gemm"], tmp_path)
