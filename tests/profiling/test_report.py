import csv
import io
import json
from pathlib import Path

import pytest

from tensmith import InputError, UnsupportedError
from tensmith.profiling import Report
from tensmith.profiling.summary import summarise
from tests.profiling.reports import MACHINE, hostile, report_of, run, sample


def cells(table, name):
    return next(line for line in table.splitlines() if line.startswith(name))[len(name) :].split()


def test_a_call_sums_its_launches_and_is_rated_against_the_machine():
    report = sample()
    call = report.calls[1]
    assert (report.total_us, report.outside_us, report.arena_bytes) == (1000, 40, 384)
    assert (call.name, call.nodes, call.count, call.duration_us) == ("matmul", ("dense", "bias"), 2, 800)
    assert (call.share, call.busy_us, call.flops, call.bytes) == (0.8, 1200, 10e6, 400e3)
    assert (call.gflops, call.peak_share, call.gbps, call.bandwidth_share) == (12.5, 0.125, 0.5, 0.05)
    assert report.metrics == {"cycles": 18900}


def test_outliers_are_left_out_and_the_timeline_is_the_median_run():
    runs = [run([(0, "add", ("n",), time)]) for time in (110, 90_000, 100, 1, 120)]
    report = summarise("m", MACHINE, runs, {})
    assert (report.total_us, report.calls[0].duration_us, report.timeline.duration_us) == (120, 110, 120)
    assert report.run_times_us == (120, 90_010, 110, 11, 130)


def test_the_table_puts_the_slowest_first_and_hides_no_time():
    table = sample().table(limit=1)
    assert "FMA peak 100 GFLOP/s" in table and "relu" not in table
    assert (
        " ".join(cells(table, "matmul"))
        == "800.0 80.0% 2 1.5 10M 400k 12.5 12% 0.5 5% 8k 4x8 -> 4x8 dense +1"
    )
    assert cells(table, "(2 more)")[:2] == ["160.0", "16.0%"]
    assert cells(table, "(outside kernels)") == ["40.0", "4.0%"]
    assert cells(sample().table(grouped=True), "relu")[:3] == ["160.0", "16.0%", "2"]
    with pytest.raises(InputError, match="limit"):
        sample().table(limit=-1)


def test_the_rows_of_the_csv_add_up_to_the_total():
    rows = list(csv.DictReader(io.StringIO(sample().csv())))
    assert [row["nodes"] for row in rows] == ["first", "dense | bias", "last", ""]
    assert sum(float(row["duration_us"]) for row in rows) == 1000
    assert float(rows[1]["cycles"]) == 8000


def test_names_stay_text_in_csv_and_in_a_terminal():
    report = hostile()
    comparison = report.compare(sample())
    for text in (report.csv(), comparison.csv()):
        rows = list(csv.reader(io.StringIO(text.encode().decode())))
        assert len({len(row) for row in rows}) == 1
        assert "'=HYPERLINK(1)" in [row[0] for row in rows]
        assert not any(cell.startswith(("=", "+", "-", "@", "\t", "\r")) for row in rows for cell in row)
    assert all(line.isprintable() for each in (report, comparison) for line in each.table().split("\n"))


@pytest.mark.parametrize("report", [sample(), hostile(), report_of([]), report_of([(0, "add", (), 0)])])
def test_json_reads_back_equal_and_renders_alike(report):
    again = Report.from_json(report.json().encode())
    assert again == report
    for render in (Report.table, Report.csv, Report.trace, Report.html):
        assert render(again) == render(report)


def test_format_1_is_still_read():
    assert Report.from_json(Path(__file__).with_name("format-1.json").read_text()) == sample()


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ('{"kind"', "{kind", InputError, "Report.json"),
        ("tensmith-profile", "other", InputError, "not a profile"),
        ('"format": 1', '"format": 2', UnsupportedError, "upgrade"),
        ('"total_us": 1000.0', '"total_us": NaN', InputError, "total_us"),
        ('"peak_gflops": 100.0', '"peak_gflops": -1', InputError, "peak_gflops"),
        ('"threads": 2', '"threads": 99999999999', InputError, "threads"),
        ('"nodes": ["first"]', '"nodes": "first"', InputError, r"calls\[0\].nodes"),
        ('"call": 2', '"call": 3', InputError, "launches"),
        ('"last_launch": 3', '"last_launch": 4', InputError, "buffers"),
        ('"timeline"', '"other"', InputError, "timeline"),
    ],
)
def test_damaged_json_is_refused_with_the_place(old, new, error, message):
    with pytest.raises(error, match=message):
        Report.from_json(sample().json().replace(old, new))


def test_the_trace_has_a_named_lane_for_each_thread():
    events = json.loads(sample().trace())["traceEvents"]
    lanes = {each["args"]["name"]: each["tid"] for each in events if each["name"] == "thread_name"}
    assert list(lanes) == ["caller", "worker 1"]
    worker = [each for each in events if each["ph"] == "X" and each["tid"] == lanes["worker 1"]]
    assert [(each["ts"], each["dur"]) for each in worker] == [(10, 50), (120, 200), (530, 200), (940, 30)]
    assert worker[1]["args"]["nodes"] == ["dense", "bias"]
    assert [each["args"]["bytes"] for each in events if each["ph"] == "C"] == [128, 128, 384, 256]


def test_a_comparison_matches_calls_by_their_nodes_however_they_were_fused():
    steps = [("conv", ("c",), 300), ("relu", ("r",), 200), ("pool", ("p",), 50), ("pad", ("d",), 10)]
    before = report_of([(index, *step) for index, step in enumerate(steps)])
    after = report_of([(0, "pool", ("p",), 20), (1, "conv_relu", ("r", "c"), 245), (2, "copy", ("n",), 5)])
    comparison = after.compare(before)
    assert comparison.speed_up == 2
    assert [(each.name, each.before_us, each.after_us) for each in comparison.changes] == [
        ("conv + relu -> conv_relu", 500, 245),
        ("pool", 50, 20),
        ("pad", 10, 0),
        ("(outside kernels)", 40, 30),
        ("copy", 0, 5),
    ]
    assert cells(comparison.table(), "pad") == ["10.0", "0.0", "-10.0", "gone", "d"]
    assert cells(comparison.table(limit=1), "(4 more)")[:2] == ["100.0", "55.0"]
    with pytest.raises(InputError, match="Report"):
        after.compare("before.json")


def test_calls_that_share_a_node_are_still_compared_one_to_one():
    report = report_of([(index, "attention", ("mask", f"layer{index}"), 10) for index in range(3)])
    assert len(report.compare(report).changes) == 3 + 1
