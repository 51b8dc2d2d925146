"""Qwen 2, 3 and 3.5."""

from dataclasses import replace
from typing import Any

from tensmith.llm.architectures.readers.common import (
    MOST_TAPS,
    QKV,
    WIDEST_HEAD,
    attention_biases,
    expert_counts,
    layers_of_kind,
    llama_family,
    window_if_used,
    with_windows,
)
from tensmith.llm.architectures.settings import Experts, Recurrence, Settings
from tensmith.llm.config import Config

_QWEN3_5 = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
}


def qwen2(config: Config) -> Settings:
    config.refuse("attention_bias", True)
    return replace(_qwen(config), biased=QKV)


def qwen3(config: Config) -> Settings:
    return replace(_qwen(config, head_dim=128), biased=attention_biases(config), query_key_norms="each head")


def qwen3_moe(config: Config) -> Settings:
    settings = llama_family(
        config,
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=24,
        num_key_value_heads=4,
        max_position_embeddings=32768,
    )
    window = window_if_used(config, 4096)
    step, dense = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise config.malformed("mlp_only_layers", "a list")
    experts = Experts(
        *expert_counts(config, 128, 8),
        config.count("moe_intermediate_size", 768),
        config.flag("norm_topk_prob", False),
        tuple(layer for layer in range(step - 1, settings.layers, step) if layer not in dense),
    )
    return replace(
        with_windows(config, settings, window, lambda layer: True),
        biased=attention_biases(config),
        query_key_norms="each head",
        experts=experts,
    )


def qwen3_5(config: Config, **differences: Any) -> Settings:
    """Its RoPE has sections for time, height and width, which in a text all have the same position."""
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {key: value for key, value in config.section(section).values.items() if key != "mrope_section"}
    settings = llama_family(config.changed(**{section: rope}), 0.25, **_QWEN3_5 | differences)
    period = config.count("full_attention_interval", 4)
    linear = layers_of_kind(config, "linear_attention", settings.layers, lambda n: (n + 1) % period != 0)
    keys, values = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if values % keys:
        raise config.malformed("linear_num_key_heads", f"a divisor of linear_num_value_heads, {values}")
    config.refuse("attn_output_gate", True)
    recurrence = Recurrence(
        tuple(layer for layer, each in enumerate(linear) if each),
        config.count("linear_conv_kernel_dim", 4, 2, MOST_TAPS),
        keys,
        values // keys,
        *(config.count(f"linear_{kind}_head_dim", 128, most=WIDEST_HEAD) for kind in ("key", "value")),
    )
    return replace(
        settings, program="qwen3_5", biased=attention_biases(config), norm_offset=1, recurrence=recurrence
    )


def qwen3_5_moe(config: Config) -> Settings:
    settings = qwen3_5(config, hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2)
    config.refuse("mlp_only_layers", [])
    width, layers = config.count("moe_intermediate_size", 512), tuple(range(settings.layers))
    return replace(
        settings,
        mlp_width=config.count("shared_expert_intermediate_size", 512),
        experts=Experts(*expert_counts(config, 256, 8), width, True, layers),
    )


def _qwen(config: Config, **differences: Any) -> Settings:
    settings = llama_family(
        config,
        vocab_size=151936,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        **differences,
    )
    config.refuse("mlp_bias", False)
    window = window_if_used(config, 4096)
    first = config.count("max_window_layers", 28, least=0)
    return with_windows(config, settings, window, lambda layer: layer >= first)
