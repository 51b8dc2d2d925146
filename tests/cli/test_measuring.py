"""`bench` and `profile` with a language model."""

import json

import pytest
from click.testing import CliRunner

from tensmith import llm
from tensmith.cli import main
from tensmith.llm.measuring import measure
from tensmith.profiling import Report
from tests.llm import reciter
from tests.llm.scripted import scripted_model


@pytest.fixture(autouse=True)
def folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(reciter.shared(tmp_path_factory, tokenizer=False).parent)


def invoke(command, status=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def test_bench_gives_speeds():
    facts = json.loads(invoke("bench reciter --prompt-tokens 70 --new-tokens 5 --users 3 --json").stdout)
    assert [facts[key] for key in ("prompt_tokens", "new_tokens", "users", "repeats")] == [70, 5, 3, 3]
    assert (
        min(facts["prefill_tokens_per_second"], facts["decode_tokens_per_second"], facts["first_token_ms"])
        > 0
    )
    table = invoke("bench reciter --repeats 1 --warmup 0").stdout
    assert all(words in table for words in ("prefill 512", "decode 128", "tokens/s", "first token"))


def test_every_round_computes_its_prompts_once(tmp_path):
    model, backend = scripted_model(llm.LanguageModel, tmp_path)
    measure(model._engine, prompt_tokens=70, new_tokens=5, users=2, repeats=2, warmup=1)
    counts = [count for step in backend.steps for count in step]
    assert sum(counts) == 3 * 2 * (70 + 1 + 5) and counts.count(70) == 3 * 2


def test_profile_takes_a_decoding_step_or_a_prompt():
    decoding, prompt = (
        Report.from_json(invoke(f"profile reciter --runs 2 --json --prompt-tokens 40 {more}").stdout)
        for more in ("", "--step prefill")
    )
    assert decoding.name == "reciter, decoding a token after 40"
    assert prompt.name == "reciter, 40 tokens of a prompt after 0"
    assert 0 < 5 * sum(x.flops for x in decoding.calls) < sum(x.flops for x in prompt.calls)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("bench reciter --shape a=1", 2, "--shape cannot apply"),
        ("bench reciter --seconds 2", 2, "--seconds cannot apply"),
        ("profile reciter --remote 127.0.0.1:1", 2, "--remote cannot apply"),
        ("profile reciter --workers 2", 2, "one worker"),
        ("bench a.onnx --users 2", 2, "--users is only for a language model"),
        ("profile a.onnx --weights int8", 2, "--weights is only for a language model"),
        ("bench reciter --prompt-tokens 19990 --new-tokens 10", 1, "20001 tokens, past the context"),
        ("bench ./none.gguf --users 2", 1, "none.gguf"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(command, status, message):
    assert message in invoke(command, status).stderr
