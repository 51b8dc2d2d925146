"""The architectures. This reads their settings without the compiler; a module of each holds its program."""

from collections.abc import Callable
from pathlib import Path

from tensmith.llm.architectures.readers import gemma, gpt, lfm, llama, qwen
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.config import CONFIG, Config, read_json

_READERS: dict[str, Callable[[Config], Settings]] = {
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gemma4_text": gemma.gemma4,
    "gemma4_unified": gemma.gemma4_unified,
    "gemma4_unified_text": gemma.gemma4_unified,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "gpt_oss": gpt.gpt_oss,
    "granite": llama.granite,
    "lfm2": lfm.lfm2,
    "llama": llama.llama,
    "ministral": llama.mistral,
    "mistral": llama.mistral,
    "mixtral": llama.mixtral,
    "olmo2": llama.olmo2,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5_moe,
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "smollm3": llama.smollm3,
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
    return settings_of(Config(read_json(folder / CONFIG)))


def settings_of(config: Config) -> Settings:
    reader: Callable[[Config], Settings] = config.choice("model_type", None, _READERS)
    _require_language_model(config)
    is_mxfp4 = reader is gpt.gpt_oss and config.section("quantization_config").get("quant_method") == "mxfp4"
    for key in ("quantization_config", "quantization", "compression_config"):
        if config.get(key) and not is_mxfp4:
            raise config.unsupported(key, "load the original checkpoint, with weights int8 or int4")
    if f"{config.get('model_type')}_text" in _READERS:  # it also has a model of images
        tying = {key: config.values[key] for key in ["tie_word_embeddings"] if key in config.values}
        config = config.section("text_config").with_defaults(**tying)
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
    if classes and not any(str(name).lower().replace("_", "") in known for name in classes):
        raise config.unsupported("architectures", f"it is not {config.get('model_type')}'s language model")
