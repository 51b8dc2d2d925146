"""LFM2."""

from dataclasses import replace

from tensmith.llm.architectures.readers.common import MOST_TAPS, layers_of_kind, llama_family
from tensmith.llm.architectures.settings import Recurrence, Settings
from tensmith.llm.config import Config


def lfm2(config: Config) -> Settings:
    settings = llama_family(
        config.changed(hidden_act=None, rms_norm_eps=config.number("norm_eps", 1e-5)),
        vocab_size=65536,
        hidden_size=2560,
        intermediate_size=12288,
        num_key_value_heads=8,
        max_position_embeddings=128000,
        tie_word_embeddings=True,
        rope_theta=1e6,
    )
    attending = config.get("full_attn_idxs", [*range(settings.layers)])
    if not isinstance(attending, list):
        raise config.malformed("full_attn_idxs", "a list")
    convolves = layers_of_kind(config, "conv", settings.layers, lambda layer: layer not in attending)
    layers = tuple(layer for layer, each in enumerate(convolves) if each)
    return replace(
        settings,
        program="lfm2",
        mlp_width=_mlp_width(config, config.count("block_ff_dim", settings.mlp_width)),
        tied=config.flag("tie_embedding", settings.tied),
        biased=("conv.conv", "conv.in_proj", "conv.out_proj") if config.flag("conv_bias", False) else (),
        recurrence=Recurrence(layers, config.count("conv_L_cache", 3, 2, MOST_TAPS), settings.width),
    )


def _mlp_width(config: Config, stated: int) -> int:
    if not config.flag("block_auto_adjust_ff_dim", True):
        return stated
    if config.with_defaults(block_ffn_dim_multiplier=1).get("block_ffn_dim_multiplier") is None:
        return 2 * stated // 3
    multiple = config.count("block_multiple_of", 256)
    return -(-int(config.number("block_ffn_dim_multiplier", 1) * (2 * stated // 3)) // multiple) * multiple
