"""GPT-2, GPT-NeoX and gpt-oss."""

from dataclasses import replace

from tensmith.llm.architectures.readers.common import (
    ACTIVATIONS,
    MOST_LAYERS,
    attention_biases,
    expert_counts,
    llama_family,
    stated_window,
    with_windows,
    without_windows,
)
from tensmith.llm.architectures.settings import Experts, Settings
from tensmith.llm.config import Config

_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt2(config: Config) -> Settings:
    def spelling(own: str, common: str) -> str:
        return common if common in config.values else own

    width = config.count(spelling("n_embd", "hidden_size"), 768)
    heads = config.count(spelling("n_head", "num_attention_heads"), 12)
    layers = config.count(spelling("n_layer", "num_hidden_layers"), 12, most=MOST_LAYERS)
    if width % heads:
        raise config.malformed(spelling("n_head", "num_attention_heads"), f"a divisor of the width, {width}")
    for key in ("rope_scaling", "rope_parameters", "sliding_window"):
        config.refuse(key)
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
    return Settings(
        program="gpt2",
        vocabulary=config.count("vocab_size", 50257),
        context_length=config.count(spelling("n_positions", "max_position_embeddings"), 1024),
        layers=layers,
        width=width,
        mlp_width=config.count("n_inner", 4 * width),
        heads=heads,
        groups=heads,
        head_width=width // heads,
        activation=config.choice("activation_function", "gelu_new", ACTIVATIONS),
        epsilon=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        scales=tuple(scale / (layer + 1) if by_layer else scale for layer in range(layers)),
        windows=(None,) * layers,
    )


def gpt_neox(config: Config) -> Settings:
    settings = without_windows(
        config.changed(rope_theta=config.get("rotary_emb_base"), partial_rotary_factor=None),
        partial_rotation=config.number("rotary_pct", 0.25),
        vocab_size=50432,
        hidden_size=6144,
        intermediate_size=24576,
        num_hidden_layers=44,
        num_attention_heads=64,
        hidden_act="gelu",
    )
    config.refuse("num_key_value_heads", settings.heads)
    attention = ("query_key_value", "dense") if config.flag("attention_bias", True) else ()
    return replace(
        settings,
        program="gpt_neox",
        epsilon=config.number("layer_norm_eps", 1e-5),
        biased=(*attention, "dense_h_to_4h", "dense_4h_to_h"),
        parallel=config.flag("use_parallel_residual", True),
    )


def gpt_oss(config: Config) -> Settings:
    config = config.with_defaults(attention_bias=True)
    settings = llama_family(
        config.changed(rope_parameters=config.get("rope_parameters", _GPT_OSS_ROPE)),
        vocab_size=201088,
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=36,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=150000,
    )
    swiglu = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
    return replace(
        with_windows(config, settings, stated_window(config, 128), lambda layer: layer % 2 == 0),
        program="gpt_oss",
        biased=attention_biases(config),
        experts=Experts(
            *expert_counts(config, 128, 4), settings.mlp_width, True, tuple(range(settings.layers))
        ),
        swiglu=swiglu,
    )
