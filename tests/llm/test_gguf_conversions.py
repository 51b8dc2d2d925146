"""Files that llama.cpp's own converter wrote, against the checkpoints that they came from."""

import json
import shutil
from contextlib import closing

import pytest

from tensmith import llm
from tensmith.llm.engine import open_engine
from tensmith.llm.text_format import TextFormat, end_ids
from tests.llm import llama_cpp_source
from tests.llm.checkpoints import random_ids, relative_error, small_config
from tests.llm.oracle import Oracle, empty_model, save_random_model
from tests.llm.test_architectures import CASES, LONGROPE, NO_TOKENS, ORIGINAL, RELATIVES
from tests.llm.test_published_models import PROMPT, folder_of

pytestmark = pytest.mark.llm

_PARTING = "\n__ggml_vocab_test__\n"
AS_ASSUMED = {"query_pre_attn_scalar": 16}  # a file has no key for these
CONFIGS = {
    "llama": CASES["llama"][0],
    "llama with biases": CASES["llama with biases"][0] | {"hidden_act": "silu"},
    "qwen2": small_config("qwen2", rope_scaling={"rope_type": "yarn", "factor": 4.0, ORIGINAL: 175}),
    "qwen3": small_config("qwen3", head_dim=16),
    "mixtral": RELATIVES["mixtral"] | {"sliding_window": None},
    "qwen3_moe": RELATIVES["qwen3_moe"] | {"mlp_only_layers": [], "norm_topk_prob": True, "num_experts": 5},
    "gemma2": RELATIVES["gemma2"] | AS_ASSUMED,
    "gemma3": RELATIVES["gemma3"] | AS_ASSUMED | {"sliding_window_pattern": 6, "num_hidden_layers": 6},
    "phi3": RELATIVES["phi3"] | {"rope_scaling": LONGROPE},
    "smollm3": small_config("smollm3", **NO_TOKENS, no_rope_layers=[1, 0]),
    "gpt_oss": RELATIVES["gpt_oss"] | {"swiglu_limit": 7.0},
    **{
        name: RELATIVES[name]
        for name in ("olmo2", "granite", "gemma4", "gemma4 with experts", "lfm2", "qwen3_5", "qwen3_5_moe")
    },
}
OPTIONS = {
    "llama with biases": {"fuse_qkv": True},
    "qwen3": {"split_max_tensors": 10},
    "qwen3_5_moe": {"fuse_gate_up_exps": True},
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    for name, config in CONFIGS.items():
        folder = save_random_model(root / name, config)
        config = config | {"architectures": [type(empty_model(folder)).__name__]}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text(
            json.dumps({"model": {"vocab": [0] * 101}, "added_tokens": []})
        )
    llama_cpp_source.convert(
        [(root / name, root / name / "model.gguf", "ALL_F32", OPTIONS.get(name, {})) for name in CONFIGS]
    )
    return root


@pytest.mark.parametrize("name", CONFIGS)
def test_each_architecture_matches_transformers(converted, name):
    ids = random_ids(120)
    with closing(open_engine(min((converted / name).glob("*.gguf")))) as engine:
        assert relative_error(engine.logits(ids), Oracle(converted / name).logits(ids)) < 2e-5


@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2", "starcoder", "mpt"]
)
def test_tokenizers_give_the_ids_that_llama_cpp_expects(name):
    file = llama_cpp_source.source() / "models" / f"ggml-vocab-{name}.gguf"
    tokenizer = TextFormat(file).tokenizer
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(_PARTING).split(_PARTING)
    expected = [[*map(int, line.split())] for line in file.with_suffix(".gguf.out").read_text().splitlines()]
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected
    assert [*map(tokenizer.decode, expected)] == texts


def test_a_published_model_keeps_its_tokens_its_template_and_its_answers(tmp_path):
    folder, file = folder_of("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "model.gguf"
    llama_cpp_source.convert([(folder, file, "MOSTLY_Q8_0", {})])
    file = shutil.move(file, tmp_path / "sha256-blob")  # as Ollama keeps it
    ours, theirs = TextFormat(file), TextFormat(folder)
    talk = [{"role": "user", "content": f"In 1,024 words,  café ☕\n\n  42: {PROMPT}"}]
    assert ours.encode_chat(ours.render_chat(talk, {})) == theirs.encode_chat(theirs.render_chat(talk, {}))
    assert end_ids(file) >= end_ids(folder)
    with llm.load(file) as model:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in "".join(reply := model.chat(question)) and reply.finish_reason == "stop"
        assert model.weight_bytes < 1.01 * file.stat().st_size
