"""Each architecture's `config.json` in one form. What is absent has `transformers`' default."""

from dataclasses import dataclass, replace

from tensmith.llm.architectures.rope import Rope, read_rope
from tensmith.llm.config import Config

_MOST_LAYERS = 4096
_WIDEST_HEAD = 4096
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


@dataclass(frozen=True)
class Settings:
    """All that decides a model's answers, besides its tensors. Its `repr` is part of the cache's key."""

    program: str  # a module of this package
    vocabulary: int
    context_length: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    groups: int  # key-value heads
    head_width: int
    activation: str
    epsilon: float
    tied: bool
    scales: tuple[float, ...]  # of each layer's attention scores
    windows: tuple[int | None, ...]  # how many tokens each layer's queries see, their own included
    rope: Rope | None = None
    biased: tuple[str, ...] = ()  # the Llama family's projections that have a bias
    head_norms: bool = False


def llama(config: Config) -> Settings:
    settings = _llama_family(config, mlp_width=11008, groups=None, context_length=2048)
    config.refuse("layer_types", ["full_attention"] * settings.layers)
    if config.count("sliding_window", settings.context_length) < settings.context_length:
        raise config.unsupported("sliding_window", "a Llama has none")
    mlp = ("gate_proj", "up_proj", "down_proj") if config.flag("mlp_bias", False) else ()
    return replace(settings, biased=_attention_biases(config) + mlp)


def mistral(config: Config) -> Settings:
    settings = _llama_family(config, mlp_width=14336, groups=8, context_length=131072)
    config.refuse("attention_bias", False)
    config.refuse("mlp_bias", False)
    return replace(settings, windows=_windows(config, settings, _window(config), first=0))


def qwen2(config: Config) -> Settings:
    config.refuse("attention_bias", True)
    return replace(_qwen(config, head_width=None), biased=_QKV)


def qwen3(config: Config) -> Settings:
    return replace(_qwen(config, head_width=128), biased=_attention_biases(config), head_norms=True)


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


def _llama_family(
    config: Config,
    *,
    mlp_width: int,
    groups: int | None,
    context_length: int,
    vocabulary: int = 32000,
    head_width: int | None = None,
) -> Settings:
    """The arguments are the defaults in which its members differ."""
    width, heads = config.count("hidden_size", 4096), config.count("num_attention_heads", 32)
    layers = config.count("num_hidden_layers", 32, most=_MOST_LAYERS)
    stated = "num_key_value_heads" in config.values  # null means one for each query head
    groups = config.count("num_key_value_heads", heads if stated or groups is None else groups)
    if heads % groups:
        raise config.malformed("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    head_width = config.count("head_dim", head_width or width // heads, most=_WIDEST_HEAD)
    if head_width % 2:
        raise config.malformed("head_dim", f"even, and so cannot be {head_width}")
    context_length = config.count("max_position_embeddings", context_length)
    return Settings(
        program="llama",
        vocabulary=config.count("vocab_size", vocabulary),
        context_length=context_length,
        layers=layers,
        width=width,
        mlp_width=config.count("intermediate_size", mlp_width),
        heads=heads,
        groups=groups,
        head_width=head_width,
        activation=config.choice("hidden_act", "silu", _ACTIVATIONS),
        epsilon=config.number("rms_norm_eps", 1e-6),
        tied=config.flag("tie_word_embeddings", False),
        scales=(head_width**-0.5,) * layers,
        windows=(None,) * layers,
        rope=read_rope(config, head_width, context_length),
    )


def _qwen(config: Config, head_width: int | None) -> Settings:
    settings = _llama_family(
        config, mlp_width=22016, groups=32, context_length=32768, vocabulary=151936, head_width=head_width
    )
    config.refuse("mlp_bias", False)
    window = _window(config) if config.flag("use_sliding_window", False) else None
    first = config.count("max_window_layers", 28, least=0)
    return replace(settings, windows=_windows(config, settings, window, first))


def _attention_biases(config: Config) -> tuple[str, ...]:
    return (*_QKV, "o_proj") if config.flag("attention_bias", False) else ()


def _window(config: Config) -> int | None:
    return None if config.values.get("sliding_window", 0) is None else config.count("sliding_window", 4096)


def _windows(config: Config, settings: Settings, window: int | None, first: int) -> tuple[int | None, ...]:
    """The layers from `first` on slide, unless `layer_types` says which do."""
    sliding = [layer >= first for layer in range(settings.layers)]
    if (kinds := config.get("layer_types")) is not None:
        if not isinstance(kinds, list) or len(kinds) != settings.layers:
            raise config.malformed("layer_types", f"a list of {settings.layers} names")
        if any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise config.unsupported("layer_types", "the choices are full_attention, sliding_attention")
        sliding = [kind == "sliding_attention" for kind in kinds]
        if any(sliding) and window is None:
            raise config.malformed("layer_types", "all full_attention where there is no sliding window")
    if window is not None and window >= settings.context_length:
        window = None
    return tuple(window if slides else None for slides in sliding)
