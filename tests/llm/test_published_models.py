"""Published models, against `transformers` in float32."""

import os
from functools import cache

import pytest

import tensmith
from tensmith import llm
from tensmith.llm.checkpoint import locate
from tests.llm.checkpoints import relative_error
from tests.llm.oracle import Oracle

pytestmark = pytest.mark.llm

PROMPT = "The lighthouse keeper kept a diary of the weather, and on the first night of the storm she wrote:"


@cache
def folder_of(name):
    try:
        return locate(name)
    except tensmith.ModelError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def published(request):
    return request.param, Oracle(folder_of(request.param))


@pytest.mark.parametrize("workers", [1, 2])
def test_logits_and_greedy_tokens_match(published, workers):
    name, oracle = published
    with llm.load(name, workers=workers) as model:
        prompt = model.tokenizer.encode(PROMPT).ids
        ids = list(model.generate_ids(prompt, max_tokens=64, stop_at_eos=False))
        text = (prompt + ids) * 4  # more than a chunk
        error = relative_error(model.logits(text), oracle.logits(text))
    print(f"{name} on {workers}: the logits' relative error is {error:.1e}")
    assert error < 2e-5
    assert len(ids) == 64 and ids == oracle.would_choose(prompt, ids)
