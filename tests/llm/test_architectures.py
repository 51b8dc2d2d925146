"""Every architecture and setting, against `transformers`."""

import itertools
from contextlib import closing

import mpmath
import numpy as np
import pytest
from safetensors.numpy import load_file

import tensmith
from tensmith import lang
from tensmith.distributed import ThreadSession
from tensmith.llm.architectures.decoder import _ACTIVATIONS
from tensmith.llm.engine import open_engine
from tensmith.llm.stores import CHUNK_TOKENS
from tensmith.runtime.pages import PAGE
from tests.llm.checkpoints import (
    BFLOAT16,
    greedy,
    random_ids,
    random_tensors,
    relative_error,
    small_config,
    write_checkpoint,
)
from tests.llm.oracle import Oracle, from_mxfp4, save_random_model
from tests.llm.test_engine import assert_logits_are_the_same_in_any_company

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"
CASES = {
    "llama": (
        small_config(
            num_attention_heads=9,
            hidden_size=72,
            tie_word_embeddings=True,
            rope_theta=500,
            rope_scaling={"rope_type": "llama3", ORIGINAL: 64, **LLAMA3},
        ),
        BFLOAT16,
    ),
    "llama with biases": (
        small_config(
            attention_bias=True, mlp_bias=True, head_dim=10, num_key_value_heads=None, hidden_act="gelu"
        ),
        None,  # mixed types
    ),
    "mistral": (
        small_config("mistral", sliding_window=7, num_key_value_heads=1, rms_norm_eps=0.01),
        np.float16,
    ),
    "qwen2": (
        small_config(
            "qwen2",
            use_sliding_window=True,
            sliding_window=20,
            max_window_layers=1,
            rope_scaling={"type": "yarn", "factor": 4.0, ORIGINAL: 175},
        ),
        BFLOAT16,
    ),
    "qwen3": (small_config("qwen3", head_dim=16, attention_bias=True, tie_word_embeddings=True), BFLOAT16),
    "gpt2": (small_config("gpt2"), np.float32),
    "gpt2 with settings": (
        small_config(
            "gpt2",
            n_inner=70,
            activation_function="relu",
            scale_attn_weights=False,
            scale_attn_by_inverse_layer_idx=True,
            reorder_and_upcast_attn=True,
            tie_word_embeddings=False,
            layer_norm_epsilon=0.01,
        ),
        np.float16,
    ),
}
SLIDING = {"head_dim": 16, "sliding_window": 7, "query_pre_attn_scalar": 11}
GEMMA3 = SLIDING | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
NO_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
LONGROPE = {"type": "longrope", "short_factor": [1, 1.5, 2], "long_factor": [1.2, 4, 9]}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 7,
}
QWEN3_5 = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 24,
}
# `transformers` writes the tensors of these.
RELATIVES = {
    "gemma2": small_config("gemma2", **SLIDING, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3": small_config("gemma3_text", **GEMMA3, rope_local_base_freq=50.0),
    "gemma3 with images": {
        "model_type": "gemma3",
        "text_config": small_config("gemma3_text", **GEMMA3),
        "vision_config": VISION,
    },
    "phi3": small_config(
        "phi3",
        **NO_TOKENS,
        **{ORIGINAL: 100},
        partial_rotary_factor=0.75,
        rope_scaling=LONGROPE,
        sliding_window=30,
    ),
    "smollm3": small_config(
        "smollm3", **NO_TOKENS, no_rope_layers=[1, 0], use_sliding_window=True, sliding_window=9
    ),
    "mixtral": small_config("mixtral", num_local_experts=3, sliding_window=150),
    "qwen3_moe": small_config(
        "qwen3_moe", num_experts=40, num_experts_per_tok=3, moe_intermediate_size=72, mlp_only_layers=[0]
    ),
    "gemma4": small_config(
        "gemma4_text",
        **GEMMA4,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=101,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        final_logit_softcapping=3.0,
    ),
    "gemma4 with experts": small_config(
        "gemma4_text",
        **GEMMA4,
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=24,
    ),
    "gemma4_unified": small_config(
        "gemma4_unified_text", **GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1
    ),
    "gpt_oss": small_config(
        "gpt_oss", head_dim=16, num_local_experts=5, num_experts_per_tok=2, sliding_window=9, swiglu_limit=1.5
    ),
    "lfm2": small_config("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=16),
    "lfm2 with biases": small_config(
        "lfm2", full_attn_idxs=[0], conv_bias=True, conv_L_cache=5, block_auto_adjust_ff_dim=False
    ),
    "qwen3_5": small_config("qwen3_5_text", **QWEN3_5, full_attention_interval=2),
    "qwen3_5_moe": small_config(
        "qwen3_5_moe_text",
        **QWEN3_5,
        layer_types=["full_attention", "linear_attention"],
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=40,
    ),
    "olmo2": small_config("olmo2"),
    "granite": small_config(
        "granite",
        attention_multiplier=0.1,
        embedding_multiplier=12.0,
        residual_multiplier=0.22,
        logits_scaling=8.0,
    ),
    "gpt_neox": small_config("gpt_neox", num_key_value_heads=None, rotary_pct=0.5, rotary_emb_base=300),
    "gpt_neox in series": small_config(
        "gpt_neox", num_key_value_heads=None, use_parallel_residual=False, attention_bias=False
    ),
}


def check(folder, workers=1):
    oracle, prompt = Oracle(folder), random_ids(CHUNK_TOKENS + 9)
    engine = open_engine(folder, workers=workers)
    try:
        assert relative_error(engine.logits(prompt), oracle.logits(prompt)) < 2e-5
        for start in (prompt[:1], prompt):
            ids = list(greedy(engine, start, 24))
            assert len(ids) == 24 and ids == oracle.would_choose(start, ids)
    finally:
        engine.close()


def written(folder, case):
    if case in RELATIVES:
        return save_random_model(folder, RELATIVES[case], "bfloat16")
    config, dtype = CASES[case]
    tensors = random_tensors(config, dtype or np.float32)
    if dtype is None:
        types = itertools.cycle([np.float32, np.float16, np.float16, BFLOAT16, BFLOAT16])
        tensors = {name: each.astype(next(types)) for name, each in tensors.items()}
    return write_checkpoint(folder, config, tensors, files=1 + (dtype is BFLOAT16))


# Each takes seconds to compile. `test_engine.py` checks a Llama, on one worker and two, in every run.
@pytest.mark.llm
@pytest.mark.parametrize("case", [*CASES, *RELATIVES])
def test_one_worker_matches_transformers(tmp_path, case):
    check(written(tmp_path, case))


@pytest.mark.distributed
@pytest.mark.parametrize("case", [*CASES, *RELATIVES])
def test_two_workers_match_transformers(tmp_path, case):
    check(written(tmp_path, case), workers=2)


@pytest.mark.llm
@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"precision": "bf16"}], ids=str)
def test_experts_stay_close_and_give_the_same_bits_in_any_company(tmp_path, options):
    oracle, ids = Oracle(written(tmp_path, "qwen3_moe")), random_ids(40)
    with closing(open_engine(tmp_path, **options)) as engine:
        assert relative_error(engine.logits(ids), oracle.logits(ids)) < 0.06
        assert_logits_are_the_same_in_any_company(engine)


@pytest.mark.llm
@pytest.mark.parametrize("case", ["lfm2 with biases", "qwen3_5", "gemma4", "gpt_oss"])
def test_so_do_states_and_windows_where_streams_must_take_turns(tmp_path, case):
    with closing(open_engine(written(tmp_path, case), cache_mb=1)) as engine:
        assert_logits_are_the_same_in_any_company(engine)


@pytest.mark.llm
def test_a_window_lets_a_sequence_outgrow_the_budget(tmp_path):
    config, ids = small_config("mistral", sliding_window=70, head_dim=32), random_ids(1000)
    with closing(open_engine(write_checkpoint(tmp_path, config), cache_mb=1)) as engine:
        assert engine.capacity * PAGE < 700
        assert relative_error(engine.logits(ids), Oracle(tmp_path).logits(ids)) < 2e-5


@pytest.mark.llm
def test_mxfp4_experts_keep_their_values(tmp_path):
    config, ids = RELATIVES["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96}, random_ids(40)
    floats, rng = (
        load_file(save_random_model(tmp_path, config) / "model.safetensors"),
        np.random.default_rng(0),
    )
    stored = dict(floats)
    for name in [each for each in floats if each.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = rng.integers(121, 125, blocks.shape[:-1], np.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = from_mxfp4(blocks, scales)
    expected = Oracle(write_checkpoint(tmp_path, config, floats)).logits(ids)
    write_checkpoint(tmp_path, config | {"quantization_config": {"quant_method": "mxfp4"}}, stored)
    with closing(open_engine(tmp_path)) as engine:
        assert (
            np.median([*map(relative_error, engine.logits(ids), expected)]) < 0.01
        )  # a tie may flip an expert


@pytest.mark.llm
@pytest.mark.parametrize("case", ["gemma4", "qwen3_5_moe"])
def test_the_text_of_a_model_that_also_sees_is_found(tmp_path, case):
    """As published: with a prefix, a stack of experts, and tensors that text has no use for."""
    folder, ids = save_random_model(tmp_path, RELATIVES[case]), random_ids(40)
    expected, kind = Oracle(folder), RELATIVES[case]["model_type"].removesuffix("_text")
    tensors = {name.replace("model.", "model.language_model."): x for name, x in expected.tensors().items()}
    unused = ["model.visual.blocks.0.norm1.weight", "mtp.layers.0.input_layernorm.weight"]
    unused += ["model.language_model.layers.3.self_attn.k_norm.weight"] * (case == "gemma4")
    config = {
        "model_type": kind,
        "text_config": RELATIVES[case],
        "architectures": [f"{kind}ForConditionalGeneration"],
    }
    folder = write_checkpoint(
        tmp_path / "whole", config, tensors | dict.fromkeys(unused, np.ones(4, np.float32))
    )
    with closing(open_engine(folder)) as engine:
        assert relative_error(engine.logits(ids), expected.logits(ids)) < 2e-5


@pytest.mark.llm
@pytest.mark.parametrize("workers", [1, 2])
def test_longrope_turns_every_key_again_once_a_sequence_is_long(tmp_path, workers):
    oracle, prompt = Oracle(written(tmp_path, "phi3")), random_ids(96)
    with closing(open_engine(tmp_path, workers=workers)) as engine:
        for _ in range(2):  # the second finds the long sequence in a cache
            ids = list(greedy(engine, prompt, 9))
            assert ids == [oracle.logits(prompt + ids[:count])[-1].argmax() for count in range(9)]


@pytest.mark.distributed
def test_as_many_workers_as_heads_match_transformers(tmp_path):
    with ThreadSession(3) as session:
        check(written(tmp_path, "gpt2"), session)


@pytest.mark.parametrize(
    ("case", "weights", "workers"),
    [
        pytest.param("llama with biases", "int4", 1, marks=pytest.mark.llm),
        pytest.param("mistral", "int8", 1, marks=pytest.mark.llm),
        pytest.param("qwen3", "int8", 1, marks=pytest.mark.llm),
        pytest.param("gpt2 with settings", "int8", 1, marks=pytest.mark.llm),
        pytest.param("llama", "int8", 2, marks=pytest.mark.distributed),
        pytest.param("qwen2", "int8", 3, marks=pytest.mark.distributed),
        pytest.param("gpt2", "int4", 2, marks=pytest.mark.distributed),
    ],
)
def test_quantised_weights_stay_close_where_widths_and_shards_cut_through_blocks(
    tmp_path, case, weights, workers
):
    config, ids = CASES[case][0], random_ids(40)
    tensors = random_tensors(config, np.float16)
    if weights == "int4":  # which holds these exactly, so that its rounding cannot hide a fault
        tensors |= {name: np.sign(each) / 5 for name, each in tensors.items() if each.ndim == 2}
    folder = write_checkpoint(tmp_path, config, tensors)
    with closing(open_engine(folder, weights=weights, workers=workers)) as engine:
        assert relative_error(engine.logits(ids), Oracle(folder).logits(ids)) < 0.06


@pytest.mark.llm
@pytest.mark.parametrize("head", ["only", "different"])
def test_tensors_are_found_as_transformers_finds_them(tmp_path, head):
    """With no prefix, with old buffers and a spare layer, and with a head though it is said to be tied."""
    config = small_config("gpt2", n_layer=1, activation_function="silu")
    stored = random_tensors(config | {"n_layer": 2, "tie_word_embeddings": False})
    tensors = {name.removeprefix("transformer."): each for name, each in stored.items()}
    tensors["h.0.attn.bias"] = np.ones((1, 1, 4, 4), bool)
    if head == "only":
        del tensors["wte.weight"]
    check(write_checkpoint(tmp_path, config, tensors))


def test_the_tanh_gelu_does_not_cancel_below_zero():
    def exact(x):
        return x * (1 + mpmath.tanh(mpmath.sqrt(2 / mpmath.pi) * (x + 0.044715 * x**3))) / 2

    points = np.linspace(-8, 8, 65, dtype=np.float32)
    with mpmath.workdps(60):
        expected = [float(exact(mpmath.mpf(float(point)))) for point in points]
    x = lang.var("x", points.shape)
    with tensmith.compile(lang.function([x], _ACTIVATIONS["gelu_tanh"](x))) as model:
        np.testing.assert_allclose(model.run({"x": points})[0], expected, rtol=2e-5)
