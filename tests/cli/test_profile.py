import json
from pathlib import Path

import pytest

from tensmith.profiling import Report, perf_events
from tests.cli.test_commands import fail, files, succeed  # noqa: F401
from tests.system import require

QUICK = "--runs 2 --warmup 0 --threads 2"


def test_each_format_is_written_from_one_profile():
    table = succeed(f"profile lookup.onnx {QUICK} --shape n=7 -o p.html -o p.csv -o p.json -o p.trace.json")
    report = Report.from_json(Path("p.json").read_text())
    assert (report.name, report.calls[0].shapes[-1]) == ("lookup.onnx", (7,))
    assert table == report.table() + "\n" and "embed" in report.calls[0].nodes
    texts = [Path(name).read_text() for name in ("p.html", "p.csv", "p.trace.json")]
    assert texts == [report.html(), report.csv(), report.trace()]


def test_a_saved_report_is_converted_and_compared():
    succeed("compile scaler.onnx")
    Path("old.json").write_text(succeed(f"profile scaler.tsm {QUICK} --inputs in.npz --json"))
    assert "(1 more)" in succeed("profile old.json --group --limit 1 -o old.html")
    assert "scaler.tsm" in Path("old.html").read_text()
    assert "1.00x" in succeed("profile old.json --compare old.json")
    assert "After:  scaler.onnx" in succeed(f"profile scaler.onnx {QUICK} --compare old.json")


def test_counters_become_metrics():
    require(perf_events.refusal("task-clock") is None, "perf_event_open is not permitted")
    facts = json.loads(succeed(f"profile scaler.onnx {QUICK} --perf task-clock,page-faults --json"))
    assert list(facts["calls"][0]["metrics"]) == ["task-clock", "page-faults"]


def test_bench_takes_its_options():
    figures = json.loads(succeed("bench scaler.onnx --repeats 2 --warmup 0 --min-repeat-ms 50 --json"))
    assert figures["repeats"] == 2 < figures["runs"] and figures["p99_ms"] <= figures["worst_ms"]
    assert "stdev" in succeed("bench scaler.onnx --repeats 1 --warmup 0 --flush-cache")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("scaler.onnx -o p.txt", ".html"),
        ("scaler.onnx --perf bogus -o p.html", "work here"),
        ("scaler.onnx --compare missing.json", "missing.json"),
        ("scaler.onnx --compare in.npz", "in.npz"),
        ("scaler.onnx --compare old.json --json", "cannot apply"),
        ("old.json --threads 2", "cannot apply"),
        (f"scaler.onnx {QUICK} -o missing/p.html", "cannot write"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(arguments, message):
    before = set(Path().iterdir())
    assert message in fail(f"profile {arguments}")
    assert set(Path().iterdir()) == before
