import io
import json
import os
import signal
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from onnx import numpy_helper, parser, save

import tensmith
from tensmith.api.building import build
from tensmith.api.options import checked_options
from tensmith.api.tuning_records import best_records, cpu_of, read_records
from tensmith.base.errors import UnsupportedError
from tensmith.base.host import host_target
from tensmith.base.target import LEVELS
from tensmith.cli import main
from tensmith.compiler.observer import Observer
from tensmith.frontend.onnx import read_model
from tensmith.tools.tuning.search import Search
from tensmith.tools.tuning.trials import WHOLE, Ratios, Trials, local_device
from tests.compiler.harness import assert_close, normal

SAMPLE = Path(__file__).parent / "samples" / "records-1.jsonl"
FEEDS = {"x": normal(24, 40)}


@pytest.fixture(autouse=True)
def short_bursts(monkeypatch):
    """No test here depends on how well a race is timed."""
    monkeypatch.setattr("tensmith.tools.tuning.trials.BURST_SECONDS", 0)


def two_layers(scale=1):
    model = parser.parse_model("""<ir_version: 9, opset_import: ["": 20]>
        g (float[24, 40] x) => (float[24, 32] y) { h = MatMul(x, a)  y = MatMul(h, b) }""")
    weights = {"a": normal(40, 48) * scale, "b": normal(48, 32)}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


class Loops(Observer):
    """Collects each kernel's loops."""

    def __init__(self):
        self.texts = []

    def wants(self, kind):
        return kind == "loops"

    def show(self, kind, title, text):
        self.texts.append(text)


def loops(tmp_path, **options):
    with open(tmp_path / "model.tsm", "wb") as file:
        build(read_model(two_layers()), checked_options(None, **options), file, observer := Loops())
    return observer.texts


def test_records_of_format_1_still_change_their_kernel_and_no_other(tmp_path):
    default, tuned = (loops(tmp_path, target="x86-64", tuning=tuning) for tuning in (None, SAMPLE))
    assert [a == b for a, b in zip(default, tuned, strict=True)] == [False, True]


def test_damaged_newer_and_foreign_lines_are_skipped_with_a_warning(tmp_path):
    good = SAMPLE.read_text().splitlines()[0]
    lines = [
        "\ufeff" + good,
        good[:30],
        "",
        good.replace('"format": 1', '"format": 2'),
        good.replace("x86", "z80"),
        "[]",
    ]
    (path := tmp_path / "records.jsonl").write_text("\r\n".join(lines))
    with pytest.warns(UserWarning, match="skipped line") as caught:
        records, skipped = read_records(path, LEVELS["x86-64"])
    assert (len(records), len(skipped)) == (1, 4)
    for warning, words in zip(
        caught, ("2: it is damaged", "format is 2", "another CPU", "not a tuning"), strict=True
    ):
        assert words in str(warning.message)


class ScriptedTrials:
    """The first kernel gains from a band share of 2, and the second crashes with it."""

    def __init__(self):
        self.tuning, self.keys = {}, []

    def build(self, tuning, file, observer):
        self.tuning = tuning
        for key in ("first", "second"):
            observer.offered(key, key, {"band share": ["4", "2", "8"], "tile": ["6x16", "4x24"]})

    def start(self, path):
        return {WHOLE: 2.0, "first": 1.0, "second": 1.0}

    def race(self, path):
        shares = {key: choices.get("band share") for key, choices in self.tuning.items()}
        if shares.get("second") == "2":
            return None
        first = 0.8 if shares.get("first") == "2" else 1.0
        noisy = Ratios([0.9] * 5 + [1.1] * 4)
        return {WHOLE: Ratios([(first + 1) / 2] * 9), "first": Ratios([first] * 9), "second": noisy}


def test_a_search_keeps_clear_wins_finds_a_crash_and_resumes():
    trials, saved = ScriptedTrials(), []

    def search(seconds):
        return Search(
            trials.build, host_target(), trials, list(saved), lambda new: saved.__setitem__(slice(None), new)
        ).run(seconds, lambda *_: None)

    outcome = search(1000)
    assert outcome.exhausted and outcome.speed_up == pytest.approx(1 / 0.9)
    assert {key: record.choices for key, record in best_records(saved).items()} == {
        "first": {"band share": "2"}
    }
    assert [(each.kernel, each.choices) for each in saved if each.ratio is None] == [
        ("second", {"band share": "2"})
    ]
    assert search(1000).trials == 0


def test_a_search_outlives_a_candidate_that_does_not_compile():
    trials, saved = ScriptedTrials(), []

    def build(tuning, file, observer):
        assert "tile" not in tuning.get("first", {})
        trials.build(tuning, file, observer)

    assert Search(build, host_target(), trials, saved, lambda _: None).run(1000, lambda *_: None).exhausted
    assert {each.ratio for each in saved if each.kernel == "first" and "tile" in each.choices} == {None}
    assert best_records(saved).keys() == {"first"}


def one_layer(text):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> g {text}')
    model.graph.initializer.append(numpy_helper.from_array(normal(40, 48), "w"))
    return model


class Offers(Loops):
    def __init__(self):
        super().__init__()
        self.names = {}

    def offered(self, kernel, key, options):
        if "tile" in options:
            self.names[key], self.tile = kernel, options["tile"][1]


def test_records_reach_a_kernel_whose_size_depends_on_data():
    model = one_layer("""(float[24, 40] x, bool[24] a, bool[24] b) => (float[?, 48] y, float[?, 48] z) {
        p = Compress<axis=0>(x, a)  y = MatMul(p, w)  q = Compress<axis=0>(x, b)  z = MatMul(q, w) }""")
    options = checked_options(None, "host")
    build(read_model(model), options, io.BytesIO(), default := Offers())
    tuning = {key: {"tile": default.tile} for key in default.names}
    build(read_model(model), replace(options, tuning=tuning), io.BytesIO(), tuned := Offers())
    assert len(default.names) == 1 and tuned.names == default.names
    assert max(default.texts, key=len).count("fma") != max(tuned.texts, key=len).count("fma")


def test_a_model_with_a_random_answer_is_refused(tmp_path):
    with tensmith.compile(
        one_layer("(float[24, 40] x) => (float[24, 40] y) { y = RandomUniformLike(x) }")
    ) as model:
        model.save(path := tmp_path / "model.tsm")
    with local_device(1) as open_session, closing(Trials(open_session, lambda _: FEEDS, 1)) as trials:
        trials.start(path)
        with pytest.raises(UnsupportedError, match="changes from run to run"):
            trials.race(path)


@pytest.mark.filterwarnings("default::UserWarning")
def test_the_command_reports_its_progress_and_the_sizes_that_it_guessed(tmp_path):
    save(
        one_layer("(float[n, 40] x) => (float[n, 48] y) { y = MatMul(x, w) }"),
        path := tmp_path / "model.onnx",
    )
    result = CliRunner().invoke(main, ["tune", str(path), "--budget", "0", "-o", str(tmp_path / "records")])
    warning, progress = result.stderr.splitlines()
    assert warning.startswith("Warning: tuning for n = 1;") and progress.endswith("improved")
    assert "after 1 trial." in result.stdout


def test_trials_reject_a_wrong_answer_and_outlive_a_crash(tmp_path):
    for name, scale in (("right", 1), ("wrong", 1.01)):
        with tensmith.compile(two_layers(scale)) as model:
            model.save(tmp_path / name)
    with local_device(1) as open_session, closing(Trials(open_session, lambda _: FEEDS, 1)) as trials:
        times = trials.start(tmp_path / "right")
        assert trials.race(tmp_path / "wrong") is None
        os.kill(trials._session.pid, signal.SIGSEGV)
        assert trials.race(tmp_path / "right") is None
        assert trials.race(tmp_path / "right").keys() == times.keys()


def test_the_command_writes_records_that_compile_takes(tmp_path):
    save(two_layers(), path := tmp_path / "model.onnx")
    records = tmp_path / "records.jsonl"
    result = CliRunner().invoke(main, ["tune", str(path), "--budget", "1", "-o", str(records), "--json"])
    assert json.loads(result.stdout)["trials"] >= 1
    assert {json.loads(line)["cpu"] for line in records.read_text().splitlines()} == {cpu_of(host_target())}
    records.write_text(records.read_text().replace('"kept": false', '"kept": true'))
    with tensmith.compile(path, tuning=records) as model:
        assert_close(model.run(FEEDS)[0], FEEDS["x"] @ normal(40, 48) @ normal(48, 32))
    (other := tmp_path / "collectives.json").write_text('{\n "format": "tensmith"\n}\n')
    for taken in (path, other):
        refused = CliRunner().invoke(main, ["tune", str(path), "-o", str(taken)])
        assert refused.exit_code != 0 and "something other than tuning records" in refused.stderr
