import json

from click.testing import CliRunner

from tensmith.cli import main
from tensmith.collectives import AlgorithmCollection, Request, TunedSelector
from tensmith.collectives.tuning import crossovers


def test_crossovers_follow_real_gains_and_ignore_noise():
    pairs = {256: (1, 2), 512: (1.03, 1), 1024: (2, 3), 2048: (5, 4), 4096: (9, 6), 8192: (11.8, 12)}
    rows = crossovers(2, {size: {"a": a, "b": b} for size, (a, b) in pairs.items()})
    assert [(row.bytes, row.algorithm) for row in rows] == [(0, "a"), (2048, "b")]


def test_the_command_measures_every_allreduce_and_saves_a_selector(tmp_path):
    path = tmp_path / "selector.json"
    command = ["tune", "--collectives", "--workers", "2", "--max-bytes", "512", "-o", str(path), "--json"]
    report = json.loads(CliRunner().invoke(main, command, catch_exceptions=False).stdout)
    assert list(report["microseconds"]["2"]) == ["256", "512"]
    assert list(report["microseconds"]["2"]["512"]) == ["one_shot", "reduce_scatter_allgather", "ring"]
    collection = AlgorithmCollection(selectors=[TunedSelector.load(path)])
    chosen = collection.select(Request("allreduce", 1 << 30, "float32", workers=2))
    assert chosen.name == report["crossovers"][-1]["algorithm"]


def test_an_unwritable_output_fails_before_any_measuring(tmp_path):
    result = CliRunner().invoke(main, ["tune", "--collectives", "-o", str(tmp_path / "no" / "s.json")])
    assert result.exit_code == 1 and "cannot write" in result.stderr and "Measuring" not in result.stderr
