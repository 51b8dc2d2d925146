"""Reads each architecture's `config.json`. What is absent has `transformers`' default."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensmith.llm.architectures.rope import read_rope
from tensmith.llm.architectures.settings import Experts, Settings
from tensmith.llm.config import Config

_MOST_LAYERS = 4096
_WIDEST_HEAD = 4096
_MOST_EXPERTS = 4096
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_QKV = ("q_proj", "k_proj", "v_proj")
_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
}
_GEMMA: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
}


def llama(config: Config) -> Settings:
    return replace(_without_windows(config), biased=_attention_biases(config) + _mlp_biases(config))


def mistral(config: Config) -> Settings:
    settings = _llama_family(
        config, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072
    )
    config.refuse("attention_bias", False)
    config.refuse("mlp_bias", False)
    return _with_windows(config, settings, _window(config, 4096), lambda layer: True)


def mixtral(config: Config) -> Settings:
    settings = mistral(config.with_defaults(rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None))
    count, chosen = _expert_counts(config, 8, 2)
    return replace(
        settings, experts=Experts(count, chosen, settings.mlp_width, True, tuple(range(settings.layers)))
    )


def qwen3_moe(config: Config) -> Settings:
    settings = _llama_family(
        config,
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=24,
        num_key_value_heads=4,
        max_position_embeddings=32768,
    )
    window = _window_if_used(config, 4096)
    step, dense = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise config.malformed("mlp_only_layers", "a list")
    experts = Experts(
        *_expert_counts(config, 128, 8),
        config.count("moe_intermediate_size", 768),
        config.flag("norm_topk_prob", False),
        tuple(layer for layer in range(step - 1, settings.layers, step) if layer not in dense),
    )
    return replace(
        _with_windows(config, settings, window, lambda layer: True),
        biased=_attention_biases(config),
        query_key_norms="each head",
        experts=experts,
    )


def qwen2(config: Config) -> Settings:
    config.refuse("attention_bias", True)
    return replace(_qwen(config), biased=_QKV)


def qwen3(config: Config) -> Settings:
    return replace(_qwen(config, head_dim=128), biased=_attention_biases(config), query_key_norms="each head")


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
    settings = _without_windows(config, vocab_size=50304, rms_norm_eps=1e-5)
    return replace(settings, biased=_attention_biases(config), norms="after", query_key_norms="all heads")


def phi3(config: Config) -> Settings:
    settings = _llama_family(
        config.with_defaults(original_max_position_embeddings=4096),
        partial_rotation=1,
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    return replace(_with_windows(config, settings, _window(config, None), lambda layer: True), fused=True)


def smollm3(config: Config) -> Settings:
    settings = _llama_family(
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
    window = _window_if_used(config, None)
    return replace(
        _with_windows(config, settings, window, lambda layer: not rotates[layer]),
        ropes=tuple(rope if turns else None for rope, turns in zip(settings.ropes, rotates)),
        biased=_attention_biases(config) + _mlp_biases(config),
    )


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
    slides = _sliding(config, full.layers, lambda layer: (layer + 1) % period != 0)
    return replace(
        sliding,  # whose context is not lengthened, since the stated one already is
        ropes=tuple((sliding if each else full).ropes[0] for each in slides),
        query_key_norms="each head",
        logit_cap=_cap(config, "final_logit_softcapping", None),
    )


def gpt_neox(config: Config) -> Settings:
    settings = _without_windows(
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


def gpt2(config: Config) -> Settings:
    def spelling(own: str, common: str) -> str:
        return common if common in config.values else own

    width = config.count(spelling("n_embd", "hidden_size"), 768)
    heads = config.count(spelling("n_head", "num_attention_heads"), 12)
    layers = config.count(spelling("n_layer", "num_hidden_layers"), 12, most=_MOST_LAYERS)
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
        activation=config.choice("activation_function", "gelu_new", _ACTIVATIONS),
        epsilon=config.number("layer_norm_epsilon", 1e-5),
        tied=config.flag("tie_word_embeddings", True),
        scales=tuple(scale / (layer + 1) if by_layer else scale for layer in range(layers)),
        windows=(None,) * layers,
    )


def _llama_family(config: Config, partial_rotation: float | None = None, **differences: Any) -> Settings:
    """`differences` are the defaults that are not Llama's. `partial_rotation` is one too, if allowed."""
    defaults = _LLAMA | differences

    def count(key: str, most: int = 1 << 31) -> int:
        return config.count(key, defaults[key], most=most)

    width, heads = count("hidden_size"), count("num_attention_heads")
    layers, stated_length = count("num_hidden_layers", _MOST_LAYERS), count("max_position_embeddings")
    groups = config.with_defaults(**defaults).count("num_key_value_heads", heads)  # null is one for each head
    if heads % groups:
        raise config.malformed("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    head_width = config.count("head_dim", defaults.get("head_dim", width // heads), most=_WIDEST_HEAD)
    if head_width % 2:
        raise config.malformed("head_dim", f"even, and so cannot be {head_width}")
    rope, context_length = read_rope(
        config, head_width, stated_length, defaults["rope_theta"], partial_rotation
    )
    return Settings(
        program="llama",
        vocabulary=count("vocab_size"),
        context_length=context_length,
        layers=layers,
        width=width,
        mlp_width=count("intermediate_size"),
        heads=heads,
        groups=groups,
        head_width=head_width,
        activation=config.choice("hidden_act", defaults["hidden_act"], _ACTIVATIONS),
        epsilon=config.number("rms_norm_eps", defaults["rms_norm_eps"]),
        tied=config.flag("tie_word_embeddings", defaults.get("tie_word_embeddings", False)),
        scales=(head_width**-0.5,) * layers,
        windows=(None,) * layers,
        ropes=(rope,) * layers,
    )


def _without_windows(config: Config, **differences: Any) -> Settings:
    settings = _llama_family(config, **differences)
    config.refuse("layer_types", ["full_attention"] * settings.layers)
    stated_length = config.count("max_position_embeddings", settings.context_length)
    if config.count("sliding_window", stated_length) < stated_length:
        raise config.unsupported("sliding_window", "this architecture has none")
    return settings


def _qwen(config: Config, **differences: Any) -> Settings:
    settings = _llama_family(
        config,
        vocab_size=151936,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        **differences,
    )
    config.refuse("mlp_bias", False)
    window = _window_if_used(config, 4096)
    first = config.count("max_window_layers", 28, least=0)
    return _with_windows(config, settings, window, lambda layer: layer >= first)


def _gemma(config: Config, period: int, **differences: Any) -> Settings:
    """The last of every `period` layers sees the whole context."""
    settings = _llama_family(config, **_GEMMA, **differences)
    return replace(
        _with_windows(config, settings, _window(config, 4096), lambda layer: (layer + 1) % period != 0),
        activation=config.choice("hidden_activation", "gelu_pytorch_tanh", _ACTIVATIONS),
        scales=(config.number("query_pre_attn_scalar", 256) ** -0.5,) * settings.layers,
        biased=_attention_biases(config),
        norms="both",
        norm_offset=1,
        embedding_scale=settings.width**0.5,
    )


def _expert_counts(config: Config, usual: int, usually_chosen: int) -> tuple[int, int]:
    count = config.count("num_local_experts", config.count("num_experts", usual), most=_MOST_EXPERTS)
    return count, config.count("num_experts_per_tok", usually_chosen, most=count)


def _attention_biases(config: Config) -> tuple[str, ...]:
    return (*_QKV, "o_proj") if config.flag("attention_bias", False) else ()


def _mlp_biases(config: Config) -> tuple[str, ...]:
    return ("gate_proj", "up_proj", "down_proj") if config.flag("mlp_bias", False) else ()


def _cap(config: Config, key: str, default: float | None) -> float | None:
    config = config.with_defaults(**{key: default})
    return None if config.get(key) is None else config.number(key)


def _window(config: Config, default: int | None) -> int | None:
    config = config.with_defaults(sliding_window=default)
    return None if config.get("sliding_window") is None else config.count("sliding_window")


def _window_if_used(config: Config, default: int | None) -> int | None:
    return _window(config, default) if config.flag("use_sliding_window", False) else None


def _sliding(config: Config, layers: int, usual: Callable[[int], bool]) -> list[bool]:
    if (kinds := config.get("layer_types")) is None:
        return [*map(usual, range(layers))]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise config.malformed("layer_types", f"a list of {layers} names")
    if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise config.unsupported("layer_types", "the choices are full_attention, sliding_attention")
    return [kind == "sliding_attention" for kind in kinds]


def _with_windows(
    config: Config, settings: Settings, window: int | None, usual: Callable[[int], bool]
) -> Settings:
    """`usual` says which layers slide, unless `layer_types` does."""
    sliding = _sliding(config, settings.layers, usual)
    if window is None and any(sliding) and config.get("layer_types"):
        raise config.malformed("layer_types", "all full_attention where there is no sliding window")
    if window is not None and window >= settings.context_length:
        window = None
    return replace(settings, windows=tuple(window if slides else None for slides in sliding))
