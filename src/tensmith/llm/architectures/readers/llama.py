"""Llama, and its nearest relatives."""

from dataclasses import replace

from tensmith.llm.architectures.readers.common import (
    attention_biases,
    expert_counts,
    llama_family,
    mlp_biases,
    stated_window,
    window_if_used,
    with_windows,
    without_windows,
)
from tensmith.llm.architectures.settings import Experts, Settings
from tensmith.llm.config import Config


def llama(config: Config) -> Settings:
    return replace(without_windows(config), biased=attention_biases(config) + mlp_biases(config))


def mistral(config: Config) -> Settings:
    settings = llama_family(
        config, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072
    )
    config.refuse("attention_bias", False)
    config.refuse("mlp_bias", False)
    return with_windows(config, settings, stated_window(config, 4096), lambda layer: True)


def mixtral(config: Config) -> Settings:
    settings = mistral(config.with_defaults(rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None))
    count, chosen = expert_counts(config, 8, 2)
    return replace(
        settings, experts=Experts(count, chosen, settings.mlp_width, True, tuple(range(settings.layers)))
    )


def granite(config: Config) -> Settings:
    settings = llama(config)
    return replace(
        settings,
        scales=(config.number("attention_multiplier", 1),) * settings.layers,
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def olmo2(config: Config) -> Settings:
    settings = without_windows(config, vocab_size=50304, rms_norm_eps=1e-5)
    return replace(settings, biased=attention_biases(config), norms="after", query_key_norms="all heads")


def phi3(config: Config) -> Settings:
    settings = llama_family(
        config.with_defaults(original_max_position_embeddings=4096),
        partial_rotation=1,
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    return replace(
        with_windows(config, settings, stated_window(config, None), lambda layer: True), fused=True
    )


def smollm3(config: Config) -> Settings:
    settings = llama_family(
        config,
        vocab_size=128256,
        hidden_size=2048,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
        rope_theta=2e6,
    )
    interval = config.count("no_rope_layer_interval", 4)
    usual = [(layer + 1) % interval for layer in range(settings.layers)]
    rotates = config.numbers("no_rope_layers", settings.layers, usual)  # despite its name, 1 has RoPE
    window = window_if_used(config, None)
    return replace(
        with_windows(config, settings, window, lambda layer: not rotates[layer]),
        ropes=tuple(rope if turns else None for rope, turns in zip(settings.ropes, rotates)),
        biased=attention_biases(config) + mlp_biases(config),
    )
