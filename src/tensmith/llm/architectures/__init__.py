"""The architectures. This reads their settings without the compiler; a module of each holds its program."""

from collections.abc import Callable
from pathlib import Path

from tensmith.llm.architectures import readers
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.config import CONFIG, Config, read_json

_READERS: dict[str, Callable[[Config], Settings]] = {
    "gemma2": readers.gemma2,
    "gemma3": readers.gemma3,
    "gemma3_text": readers.gemma3,
    "gpt2": readers.gpt2,
    "gpt_neox": readers.gpt_neox,
    "granite": readers.granite,
    "llama": readers.llama,
    "ministral": readers.mistral,
    "mistral": readers.mistral,
    "mixtral": readers.mixtral,
    "olmo2": readers.olmo2,
    "phi3": readers.phi3,
    "qwen2": readers.qwen2,
    "qwen3": readers.qwen3,
    "qwen3_moe": readers.qwen3_moe,
    "smollm3": readers.smollm3,
}

# What variants of these architectures add, and the values that change nothing. A reader may implement some.
_NOT_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "add_cross_attention": (False,),
    "alibi": (False,),
    "attention_chunk_size": (),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": ([],),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "per_layer_config": ({},),
    "pruned_heads": ({},),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "transformers_weights": (),
    "use_bidirectional_attention": (False,),
}


def read_settings(folder: Path) -> Settings:
    config = Config(read_json(folder / CONFIG))
    reader: Callable[[Config], Settings] = config.choice("model_type", None, _READERS)
    _require_language_model(config)
    for key in ("quantization_config", "quantization", "compression_config"):
        if config.get(key):
            raise config.unsupported(key, "load the original checkpoint, with weights int8 or int4")
    if config.get("model_type") == "gemma3":  # which also has a model of images
        config = config.section("text_config")
    settings = reader(config)
    for key, harmless in _NOT_IMPLEMENTED.items():
        if key not in config.asked:
            config.refuse(key, *harmless)
    return settings


def _require_language_model(config: Config) -> None:
    """A classifier, or a model with code of its own, may share a language model's type and tensors."""
    classes = config.get("architectures", [])
    if not isinstance(classes, list):
        raise config.malformed("architectures", "a list")
    endings = ("forcausallm", "lmheadmodel", "doubleheadsmodel", "forconditionalgeneration", "model")
    known = {name.replace("_", "") + ending for name in _READERS for ending in endings}
    if classes and not any(str(name).lower() in known for name in classes):
        raise config.unsupported("architectures", f"it is not {config.get('model_type')}'s language model")
