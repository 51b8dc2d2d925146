"""Gemma 2, 3 and 4."""

from dataclasses import replace
from typing import Any

from tensmith.llm.architectures.readers.common import (
    ACTIVATIONS,
    MOST_EXPERTS,
    WIDEST_HEAD,
    attention_biases,
    llama_family,
    sliding_layers,
    stated_window,
    with_windows,
)
from tensmith.llm.architectures.rope import read_rope
from tensmith.llm.architectures.settings import Experts, Settings
from tensmith.llm.config import Config

_GEMMA: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_KINDS = ("full_attention", "sliding_attention")
_HEAD_KEYS = ("head_dim", "num_key_value_heads")
_GEMMA4_ROPES = {
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {"rope_theta": 10000},
    }
}


def gemma2(config: Config) -> Settings:
    settings = _gemma(config, 2, vocab_size=256000, max_position_embeddings=8192)
    return replace(
        settings,
        score_cap=_cap(config, "attn_logit_softcapping", 50),
        logit_cap=_cap(config, "final_logit_softcapping", 30),
    )


def gemma3(config: Config) -> Settings:
    """Its sliding layers and its full ones each have a RoPE of their own."""
    period, sections = config.count("sliding_window_pattern", 6), config.section("rope_parameters")
    own = {kind: dict(sections.section(f"{kind}_attention").values) for kind in ("full", "sliding")}
    own["full"] |= config.section("rope_scaling").values
    own["sliding"].setdefault("rope_theta", config.get("rope_local_base_freq", 10000))
    full, sliding = (
        _gemma(
            config.changed(rope_parameters=parameters, rope_scaling=None),
            period,
            vocab_size=262208,
            max_position_embeddings=131072,
            rope_theta=1e6,
        )
        for parameters in own.values()
    )
    slides = sliding_layers(config, full.layers, lambda layer: (layer + 1) % period != 0)
    return replace(
        sliding,  # whose context is not lengthened, since the stated one already is
        ropes=tuple((sliding if each else full).ropes[0] for each in slides),
        query_key_norms="each head",
        logit_cap=_cap(config, "final_logit_softcapping", None),
    )


def gemma4(config: Config) -> Settings:
    config.refuse("use_bidirectional_attention", "vision")
    plain = config.changed(rope_parameters=None)
    settings = llama_family(
        plain, **_GEMMA | {"num_hidden_layers": 30}, vocab_size=262144, max_position_embeddings=131072
    )
    slides = sliding_layers(config, settings.layers, lambda layer: (layer + 1) % 6 != 0)
    slides[-1], window = False, config.count("sliding_window", 512)
    shapes, sections = _head_shapes(config, settings, slides), config.with_defaults(**_GEMMA4_ROPES)
    ropes = {
        (is_sliding, width): read_rope(
            config.changed(
                rope_parameters=sections.section("rope_parameters").section(_KINDS[is_sliding]).values
            ),
            width,
            settings.context_length,
            10000,
            None,
        )[0]
        for is_sliding, (_, width) in dict.fromkeys(zip(slides, shapes))
    }
    sources, each_layer = _key_sources(config, slides), config.count("hidden_size_per_layer_input", 256, 0)
    if any(shapes[layer] != shapes[source] for layer, source in enumerate(sources)):
        raise config.malformed("per_layer_config", "the same for layers that share keys")
    if each_layer:
        config.with_defaults(vocab_size_per_layer_input=262144).refuse(
            "vocab_size_per_layer_input", settings.vocabulary
        )
    return replace(
        settings,
        program="gemma4",
        activation=config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS),
        scales=(1.0,) * settings.layers,
        windows=tuple(window if each and window < settings.context_length else None for each in slides),
        ropes=tuple(ropes[each, width] for each, (_, width) in zip(slides, shapes)),
        biased=attention_biases(config),
        embedding_scale=settings.width**0.5,
        logit_cap=_cap(config, "final_logit_softcapping", None),
        experts=_gemma4_experts(config, settings.layers),
        head_shapes=shapes,
        key_sources=sources,
        keys_as_values=tuple(
            layer for layer, each in enumerate(slides) if config.flag("attention_k_eq_v", False) and not each
        ),
        layer_input_width=each_layer,
        doubles_mlps=config.flag("use_double_wide_mlp", False),
    )


def gemma4_unified(config: Config) -> Settings:
    """The 12B model, which has no embeddings for each layer."""
    defaults = {"sliding_window": 1024, "max_position_embeddings": 262144, "hidden_size_per_layer_input": 0}
    return gemma4(config.with_defaults(**defaults))


def _head_shapes(config: Config, settings: Settings, slides: list[bool]) -> tuple[tuple[int, int], ...]:
    own = {"head_dim": config.count("global_head_dim", 512, most=WIDEST_HEAD)}
    if config.flag("attention_k_eq_v", False):
        own["num_key_value_heads"] = config.count("num_global_key_value_heads", settings.groups)
    usual = {str(layer): own for layer, each in enumerate(slides) if not each}
    listed = config.with_defaults(per_layer_config=usual).section("per_layer_config")
    shapes = [(settings.groups, settings.head_width)] * settings.layers
    for key in listed.values:
        layer = listed.section(key)
        if not (key.isdecimal() and int(key) < settings.layers) or layer.values.keys() - _HEAD_KEYS:
            raise listed.unsupported(key, f"a layer can have only its own {' and '.join(_HEAD_KEYS)}")
        groups = layer.count("num_key_value_heads", settings.groups)
        width = layer.count("head_dim", settings.head_width, most=WIDEST_HEAD)
        if settings.heads % groups or width % 2:
            raise listed.malformed(key, f"of an even width, with a divisor of {settings.heads} heads")
        shapes[int(key)] = groups, width
    return tuple(shapes)


def _key_sources(config: Config, slides: list[bool]) -> tuple[int, ...]:
    """Each of the last layers reads the keys and values of the latest of its kind that has its own."""
    own = len(slides) - config.count("num_kv_shared_layers", 0, 0, len(slides))
    latest = {kind: layer for layer, kind in enumerate(slides[:own])}
    if set(slides) - set(latest):
        raise config.malformed("num_kv_shared_layers", "such that a layer of each kind has its own keys")
    return (*range(own), *(latest[kind] for kind in slides[own:]))


def _gemma4_experts(config: Config, layers: int) -> Experts | None:
    config.get("num_experts")  # which may be given though it is not used
    if not config.flag("enable_moe_block", False):
        return None
    count = config.count("num_experts", most=MOST_EXPERTS)
    chosen, width = config.count("top_k_experts", most=count), config.count("moe_intermediate_size")
    return Experts(count, chosen, width, True, tuple(range(layers)))


def _gemma(config: Config, period: int, **differences: Any) -> Settings:
    """The last of every `period` layers sees the whole context."""
    settings = llama_family(config, **_GEMMA, **differences)
    return replace(
        with_windows(config, settings, stated_window(config, 4096), lambda layer: (layer + 1) % period != 0),
        activation=config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS),
        scales=(config.number("query_pre_attn_scalar", 256) ** -0.5,) * settings.layers,
        biased=attention_biases(config),
        norms="both",
        norm_offset=1,
        embedding_scale=settings.width**0.5,
    )


def _cap(config: Config, key: str, default: float | None) -> float | None:
    config = config.with_defaults(**{key: default})
    return None if config.get(key) is None else config.number(key)
