"""What `config.json` means. The oracle is the model that `transformers` makes of it."""

import json

import numpy as np
import pytest

import tensmith
from tensmith.llm.architectures import read_settings
from tests.llm.checkpoints import small_config
from tests.llm.oracle import empty_model

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768}
MIXED = ["sliding_attention", "full_attention"]


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_settings(folder)


@pytest.mark.parametrize(
    "rope",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_theta": 5},
        {"rope_scaling": {"type": "linear", "factor": 2.5}, "rope_parameters": {"rope_theta": 77}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_theta": 500000.0, "rope_scaling": LLAMA3 | {ORIGINAL: 8192}},
        {"rope_parameters": LLAMA3 | {"factor": 8.0, "rope_theta": 500000.0}},
        {"rope_scaling": LLAMA3 | {ORIGINAL: 8192}, ORIGINAL: 512},
        {"rope_theta": 1e6, "rope_scaling": YARN},
        {"rope_scaling": YARN | {"factor": None, ORIGINAL: 4096}},
        {"rope_scaling": YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}},
        {"rope_scaling": YARN | {"attention_factor": 1.3, "type": "linear"}},
        {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        {"rope_scaling": YARN | {"mscale": 0.7}},
    ],
    ids=str,
)
def test_rotary_frequencies_are_those_of_transformers(tmp_path, rope):
    ours = read(tmp_path, small_config(head_dim=128, max_position_embeddings=131072, **rope)).ropes[0]
    theirs = empty_model(tmp_path).model.rotary_emb
    expected = type(theirs)(theirs.config)
    np.testing.assert_allclose(ours.frequencies, expected.inv_freq.numpy(), rtol=3e-7)
    assert np.mean(np.float32(ours.frequencies) == expected.inv_freq.numpy()) > 0.9
    assert ours.amplitude == pytest.approx(expected.attention_scaling, rel=1e-12)


@pytest.mark.parametrize(
    "config",
    [
        *({"model_type": kind} for kind in ("llama", "mistral", "qwen2", "qwen3", "olmo2", "granite")),
        *({"model_type": kind} for kind in ("gemma2", "gemma3_text", "smollm3")),
        {"model_type": "llama", "num_attention_heads": 16, "attention_bias": True, "head_dim": None},
        {"model_type": "mistral", "num_key_value_heads": 2, "sliding_window": None, "head_dim": 96},
        {"model_type": "qwen2", "num_attention_heads": 16, "num_key_value_heads": None, "sliding_window": 9},
        {"model_type": "qwen2", "use_sliding_window": True},
        {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": None},
        small_config("mistral", layer_types=MIXED, sliding_window=5, head_dim=8),
        small_config("qwen3", layer_types=MIXED, use_sliding_window=True, sliding_window=5),
        small_config("qwen3", use_sliding_window=True, sliding_window=5, max_window_layers=0),
    ],
    ids=str,
)
def test_the_llama_family_has_the_defaults_of_transformers(tmp_path, config):
    ours, model = read(tmp_path, config), empty_model(tmp_path)
    theirs, layers = model.config, model.model.layers
    attention = layers[0].self_attn
    assert (ours.vocabulary, ours.width) == model.lm_head.weight.shape
    assert (ours.heads * ours.head_width, ours.width) == attention.q_proj.weight.shape
    assert (ours.groups * ours.head_width, ours.width) == attention.k_proj.weight.shape
    assert (ours.head_width, ours.mlp_width) == (attention.head_dim, layers[0].mlp.up_proj.out_features)
    assert (ours.context_length, ours.epsilon) == (theirs.max_position_embeddings, theirs.rms_norm_eps)
    assert ours.tied == (model.lm_head.weight is model.model.embed_tokens.weight)
    names = [name.split(".") for name, _ in layers[0].named_parameters()]
    assert set(ours.biased) == {name[-2] for name in names if name[-1] == "bias"}
    everywhere = getattr(theirs, "sliding_window", None)
    assert list(ours.windows) == [getattr(each.self_attn, "sliding_window", everywhere) for each in layers]
    assert list(ours.scales) == [each.self_attn.scaling for each in layers]


@pytest.mark.parametrize(
    ("kind", "scaling", "length"),
    [
        ("qwen2", {"type": "yarn", "factor": 4.0, ORIGINAL: 1100}, 4400),
        ("qwen2", {"type": "yarn", "factor": 4.0, ORIGINAL: 275}, 1100),
        ("llama", {"type": "linear", "factor": 2.0}, 2200),
        ("llama", {"type": "dynamic", "factor": 2.0}, 1100),
        ("llama", LLAMA3 | {ORIGINAL: 1100}, 1100),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, 1100),
    ],
)
def test_scaling_lengthens_a_context_that_is_stated_unscaled(tmp_path, kind, scaling, length):
    assert read(tmp_path, small_config(kind, rope_scaling=scaling)).context_length == length


@pytest.mark.parametrize(
    "config", [{}, {"hidden_size": 96, "num_attention_heads": 4, "max_position_embeddings": 9}], ids=str
)
def test_gpt2_has_the_defaults_and_spellings_of_transformers(tmp_path, config):
    ours, model = read(tmp_path, {"model_type": "gpt2", **config}), empty_model(tmp_path)
    body = model.transformer
    assert (ours.vocabulary, ours.width) == body.wte.weight.shape
    assert (ours.context_length, ours.mlp_width) == (len(body.wpe.weight), body.h[0].mlp.c_fc.nf)
    assert (ours.heads, ours.epsilon, ours.tied) == (body.h[0].attn.num_heads, body.ln_f.eps, True)
    assert list(ours.scales) == [each.attn.scaling for each in body.h]


@pytest.mark.parametrize(
    ("kind", "setting", "named"),
    [
        ("mamba", {}, "mamba"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
        ("llama", {"hidden_act": "mish"}, "hidden_act.*mish"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"rope_parameters": {"rope_type": "axial"}}, "axial"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"layer_types": MIXED}, "layer_types"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "rope_parameters"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("qwen3", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, kind, setting, named):
    with pytest.raises(tensmith.UnsupportedError, match=named):
        read(tmp_path, small_config(kind, **setting))


@pytest.mark.parametrize(
    ("kind", "setting", "named"),
    [
        (None, {}, "model_type"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("llama", {"head_dim": 7}, "head_dim"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor.*missing"),
        ("qwen2", {"layer_types": MIXED}, "layer_types"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "rope_scaling.short_factor"),
        ("phi3", {"partial_rotary_factor": 0.4}, "partial_rotary_factor"),
        ("gpt2", {"n_head": 5}, "n_head"),
    ],
)
def test_settings_that_contradict_each_other_are_named(tmp_path, kind, setting, named):
    with pytest.raises(tensmith.ModelError, match=named):
        read(tmp_path, small_config(kind, **setting))


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "gpt2", "gemma3_text", "phi3", "smollm3"])
def test_no_value_of_any_setting_escapes_as_another_error(tmp_path, kind):
    rope = {} if kind == "gpt2" else {"rope_theta": 100.0, "use_sliding_window": True}
    config = small_config(kind, architectures=[], layer_types=None, sliding_window=None, **rope)
    section = LLAMA3 | YARN | {"beta_fast": 32, "mscale": 1, "mscale_all_dim": 1, "truncate": True}
    for value in ("text", -1, 0, 0.5, 1e-320, 1e308, 10**400, float("nan"), True, [[]], {"a": 1}):
        changes = [{key: value} for key in config]
        changes += [
            {"rope_scaling": section | {"rope_type": scaling, key: value}}
            for scaling in ("yarn", "llama3")
            for key in section
        ]
        for change in changes:
            try:
                read(tmp_path, config | change)
            except (tensmith.ModelError, tensmith.UnsupportedError) as error:
                assert "config.json" in str(error)
