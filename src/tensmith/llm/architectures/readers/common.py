"""What most readers share: the settings of the Llama family, its windows and its biases."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tensmith.llm.architectures.rope import read_rope
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.config import Config

MOST_LAYERS = 4096
WIDEST_HEAD = 4096
MOST_EXPERTS = 4096
MOST_TAPS = 64
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
QKV = ("q_proj", "k_proj", "v_proj")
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


def llama_family(config: Config, partial_rotation: float | None = None, **differences: Any) -> Settings:
    """`differences` are the defaults that are not Llama's. `partial_rotation` is one too, if allowed."""
    defaults = _LLAMA | differences

    def count(key: str, most: int = 1 << 31) -> int:
        return config.count(key, defaults[key], most=most)

    width, heads = count("hidden_size"), count("num_attention_heads")
    layers, stated_length = count("num_hidden_layers", MOST_LAYERS), count("max_position_embeddings")
    groups = config.with_defaults(**defaults).count("num_key_value_heads", heads)  # null is one for each head
    if heads % groups:
        raise config.malformed("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    head_width = config.count("head_dim", defaults.get("head_dim", width // heads), most=WIDEST_HEAD)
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
        activation=config.choice("hidden_act", defaults["hidden_act"], ACTIVATIONS),
        epsilon=config.number("rms_norm_eps", defaults["rms_norm_eps"]),
        tied=config.flag("tie_word_embeddings", defaults.get("tie_word_embeddings", False)),
        scales=(head_width**-0.5,) * layers,
        windows=(None,) * layers,
        ropes=(rope,) * layers,
    )


def without_windows(config: Config, **differences: Any) -> Settings:
    settings = llama_family(config, **differences)
    config.refuse("layer_types", ["full_attention"] * settings.layers)
    stated_length = config.count("max_position_embeddings", settings.context_length)
    if config.count("sliding_window", stated_length) < stated_length:
        raise config.unsupported("sliding_window", "this architecture has none")
    return settings


def expert_counts(config: Config, usual: int, usually_chosen: int) -> tuple[int, int]:
    count = config.count("num_local_experts", config.count("num_experts", usual), most=MOST_EXPERTS)
    return count, config.count("num_experts_per_tok", usually_chosen, most=count)


def attention_biases(config: Config) -> tuple[str, ...]:
    return (*QKV, "o_proj") if config.flag("attention_bias", False) else ()


def mlp_biases(config: Config) -> tuple[str, ...]:
    return ("gate_proj", "up_proj", "down_proj") if config.flag("mlp_bias", False) else ()


def stated_window(config: Config, default: int | None) -> int | None:
    config = config.with_defaults(sliding_window=default)
    return None if config.get("sliding_window") is None else config.count("sliding_window")


def window_if_used(config: Config, default: int | None) -> int | None:
    return stated_window(config, default) if config.flag("use_sliding_window", False) else None


def layers_of_kind(config: Config, kind: str, layers: int, usual: Callable[[int], bool]) -> list[bool]:
    """Whether each is of `kind`, where the others are full attention."""
    if (kinds := config.get("layer_types")) is None:
        return [*map(usual, range(layers))]
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise config.malformed("layer_types", f"a list of {layers} names")
    if any(each not in ("full_attention", kind) for each in kinds):
        raise config.unsupported("layer_types", f"the choices are full_attention, {kind}")
    return [each == kind for each in kinds]


def sliding_layers(config: Config, layers: int, usual: Callable[[int], bool]) -> list[bool]:
    return layers_of_kind(config, "sliding_attention", layers, usual)


def with_windows(
    config: Config, settings: Settings, window: int | None, usual: Callable[[int], bool]
) -> Settings:
    """`usual` says which layers slide, unless `layer_types` does."""
    sliding = sliding_layers(config, settings.layers, usual)
    if window is None and any(sliding) and config.get("layer_types"):
        raise config.malformed("layer_types", "all full_attention where there is no sliding window")
    if window is not None and window >= settings.context_length:
        window = None
    return replace(settings, windows=tuple(window if slides else None for slides in sliding))
