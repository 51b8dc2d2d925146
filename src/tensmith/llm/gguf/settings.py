"""Turns a GGUF file's metadata back into the `config.json` that it came from, and reads that.

What a file leaves out has the value that llama.cpp assumes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from tensmith.base.errors import ModelError
from tensmith.llm.architectures import settings_of
from tensmith.llm.architectures.readers.common import MOST_LAYERS
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.config import Config
from tensmith.llm.gguf.files import GgufFile

Values: TypeAlias = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_BIASES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
}
# With the values that change nothing.
_NOT_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "pooling_type": (0,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_DEPTHS_OF_27B = {"gemma2": 46, "gemma3": 62}  # whose scores have a scale of their own


def read_gguf_settings(file: GgufFile) -> Settings:
    file.metadata.refuse("general.type", "model")
    file.metadata.refuse("prism.hadamard.version")  # its weights are rotated
    model_type, details = file.metadata.choice("general.architecture", None, _ARCHITECTURES)
    model = _Model(file)
    for key, harmless in _NOT_IMPLEMENTED.items():
        model.own.refuse(key, *harmless)
    values = {"model_type": model_type, **model.usual_values()}
    settings = settings_of(Config(values | details(model, values), file=f"{file.path.name}, as config.json"))
    stored = {
        name.split(".", 2)[2] for name in file.tensors if name.startswith("blk.") and name.count(".") > 1
    }
    stored |= {f"attn_{each}.bias" for each in "qkv" if "attn_qkv.bias" in stored and not settings.fused}
    settings = replace(
        settings, biased=tuple(name for name, own in _BIASES.items() if f"{own}.bias" in stored)
    )
    return model.with_slowed_ropes(settings) if ROPE_TENSORS[0] in file.tensors else settings


class _Model:
    def __init__(self, file: GgufFile) -> None:
        self.file, self.name = file, file.metadata.get("general.architecture")
        self.own = own = file.section(self.name)
        blocks = own.count("block_count", most=MOST_LAYERS)  # the last may only guess further tokens
        self.layers = blocks - own.count("nextn_predict_layers", 0, 0, blocks - 1)
        self.width, self.heads = own.count("embedding_length"), self.same_in_all("attention.head_count")
        self.head_width = own.count("attention.key_length", self.width // self.heads)
        own.refuse("attention.value_length", self.head_width)
        self.experts = own.count("expert_count", 0, 0)

    def by_layer(self, key: str, default: int | None = None) -> list[int]:
        if not isinstance(values := self.own.get(key), list):
            return [self.own.count(key, default, least=0)] * self.layers
        if len(values) < self.layers or not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.own.malformed(key, f"{self.layers} whole numbers")
        return [*map(int, values[: self.layers])]

    def same_in_all(self, key: str, default: int | None = None) -> int:
        """A layer that lacks the part has 0."""
        if len(values := set(self.by_layer(key, default)) - {0}) != 1:
            raise self.own.malformed(key, "one number above 0 for all layers")
        return values.pop()

    def kinds(self, key: str, kind: str, period: int) -> list[str]:
        """From a flag for each layer, or from how often one is full attention."""
        if not isinstance(self.own.get(key), list):
            period = self.own.count(key, period)
            return [kind if (layer + 1) % period else "full_attention" for layer in range(self.layers)]
        return [kind if each else "full_attention" for each in self.by_layer(key)]

    def windows(self, period: int, default: int = 0) -> Values:
        window = self.own.count("attention.sliding_window", default, least=0)
        kinds = self.kinds("attention.sliding_window_pattern", "sliding_attention", period)
        return {
            "sliding_window": window or None,
            "layer_types": kinds if window else ["full_attention"] * len(kinds),
        }

    def usual_values(self) -> Values:
        own, tensors = self.own, self.file.tensors
        if (embedding := tensors.get("token_embd.weight")) is None or len(embedding.shape) != 2:
            raise ModelError(f"'{self.file.path}' has no matrix 'token_embd.weight'")
        values = {
            "vocab_size": int(embedding.shape[1]),
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "head_dim": self.head_width,
            "max_position_embeddings": own.count("context_length"),
            "rms_norm_eps": own.number("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in tensors,
            "rope_parameters": self._rope(),
        }
        if self.name != "gemma4":  # whose layers differ
            values["num_key_value_heads"] = self.same_in_all("attention.head_count_kv", self.heads)
            values["intermediate_size"] = self.same_in_all("feed_forward_length", 1 if self.experts else None)
        if self.experts:
            chosen = own.count("expert_used_count", most=self.experts)
            values |= {"num_experts": self.experts, "num_experts_per_tok": chosen}
        return values

    def floats(self, name: str) -> list[float]:
        if (tensor := self.file.tensors.get(name)) is None or tensor.data.dtype != np.float32:
            raise ModelError(f"'{self.file.path}' has no tensor {name!r} of type F32")
        return [*map(float, tensor.data.ravel())]

    def with_slowed_ropes(self, settings: Settings) -> Settings:
        """Layers with no window divide each frequency by a factor."""
        factors, ropes = np.array(self.floats(ROPE_TENSORS[0]), np.float32), list(settings.ropes)
        kinds = self.windows(6)["layer_types"] if self.name == "gemma4" else ["full_attention"] * self.layers
        for layer, rope in enumerate(ropes):
            if rope and kinds[layer] == "full_attention":
                if len(factors) != len(rope.frequencies) or not (factors > 1e-30).all():
                    raise ModelError(
                        f"'{self.file.path}': {ROPE_TENSORS[0]} must have a factor above 0 for each pair"
                    )
                slowed = np.array(rope.frequencies, np.float32) / factors
                ropes[layer] = replace(rope, frequencies=tuple(slowed.tolist()))
        return replace(settings, ropes=tuple(ropes))

    def _rope(self) -> Values:
        own = self.own
        turned = own.count("rope.dimension_count", self.head_width, most=self.head_width)
        share = 1 if turned == self.head_width else (turned + 0.5) / self.head_width  # which is rounded down
        rope = {"rope_theta": own.number("rope.freq_base", 10000, 1), "partial_rotary_factor": share}
        kind = own.choice(
            "rope.scaling.type", "linear", {x: x for x in ("none", "linear", "yarn", "longrope")}
        )
        factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1
        original = {"original_max_position_embeddings": own.get("rope.scaling.original_context_length")}
        if ROPE_TENSORS[1] in self.file.tensors:
            factors = {
                f"{each}_factor": self.floats(f"rope_factors_{each}.weight") for each in ("short", "long")
            }
            amplitude = own.number("rope.scaling.attn_factor", 1)
            return rope | original | factors | {"rope_type": "longrope", "attention_factor": amplitude}
        own.refuse("rope.scaling.attn_factor", 1)
        if kind == "yarn":
            # Like llama.cpp, pass over `yarn_attn_factor`, which may be only a part of the scale.
            rope |= original | {
                key: own.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow")
            }
            truncates = own.flag("rope.scaling.yarn_truncate", self.name != "gpt-oss")
            return rope | {"rope_type": "yarn", "factor": factor, "truncate": truncates}
        if kind == "linear" and factor != 1:  # the stated context is the longer one already
            shorter = max(int(own.count("context_length") / own.number("rope.scaling.factor", factor)), 1)
            return rope | {
                "rope_type": "linear",
                "factor": factor,
                "original_max_position_embeddings": shorter,
            }
        return rope


def _plain(model: _Model, values: Values) -> Values:
    return {"sliding_window": model.own.get("attention.sliding_window") or None}


def _llama(model: _Model, values: Values) -> Values:
    return {"model_type": "mixtral"} if model.experts else {}


def _qwen3_moe(model: _Model, values: Values) -> Values:
    return {"moe_intermediate_size": model.same_in_all("expert_feed_forward_length"), "norm_topk_prob": True}


def _qwen3_5(model: _Model, values: Values) -> Values:
    own, heads = model.own, model.own.count("ssm.time_step_rank")
    key = "attention.recurrent_layers" if own.get("attention.recurrent_layers") else "full_attention_interval"
    return {
        "layer_types": model.kinds(key, "linear_attention", 4),
        "linear_conv_kernel_dim": own.count("ssm.conv_kernel"),
        "linear_key_head_dim": own.count("ssm.state_size"),
        "linear_num_key_heads": own.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": own.count("ssm.inner_size") // heads,
        "moe_intermediate_size": model.experts and model.same_in_all("expert_feed_forward_length"),
        "shared_expert_intermediate_size": own.get("expert_shared_feed_forward_length"),
    }


def _granite(model: _Model, values: Values) -> Values:
    own = model.own
    own.refuse("rope.scaling.finetuned", True)  # or it has no RoPE
    return {
        "attention_multiplier": own.get("attention.scale") or model.head_width**-0.5,
        "embedding_multiplier": own.get("embedding_scale") or 1,
        "residual_multiplier": own.get("residual_scale") or 1,
        "logits_scaling": own.number("logit_scale"),
    }


def _phi3(model: _Model, values: Values) -> Values:
    original = model.own.get("rope.scaling.original_context_length")
    return _plain(model, values) | {"original_max_position_embeddings": original}


def _smollm3(model: _Model, values: Values) -> Values:
    key = "attention.rope_pattern"
    return {"no_rope_layers": model.by_layer(key) if model.own.get(key) else None}


def _gemma(model: _Model, values: Values) -> Values:
    is_27b = model.layers == _DEPTHS_OF_27B[model.name]
    own = {
        "query_pre_attn_scalar": model.width // model.heads if is_27b else model.head_width,
        "final_logit_softcapping": model.own.get("final_logit_softcapping", 30 * (model.name == "gemma2"))
        or None,
    }
    if model.name == "gemma2":
        return (
            own
            | model.windows(2, 4096)
            | {"attn_logit_softcapping": model.own.get("attn_logit_softcapping", 50)}
        )
    return own | model.windows(6) | _two_ropes(model, values)


def _two_ropes(model: _Model, values: Values) -> Values:
    sliding = {"rope_theta": model.own.number("rope.freq_base_swa", 10000, 1)}
    return {"rope_parameters": {"full_attention": values["rope_parameters"], "sliding_attention": sliding}}


def _gemma4(model: _Model, values: Values) -> Values:
    own, windows = model.own, model.windows(6)
    groups, units = (
        model.by_layer("attention.head_count_kv", model.heads),
        model.by_layer("feed_forward_length"),
    )
    shared, narrow = own.count("attention.shared_kv_layers", 0, 0), own.count("attention.key_length_swa")
    own.refuse("rope.dimension_count_swa", narrow)
    widths = [model.head_width if kind == "full_attention" else narrow for kind in windows["layer_types"]]
    stored = [f"blk.{layer}.attn_v.weight" in model.file.tensors for layer in range(model.layers - shared)]
    return (
        windows
        | _two_ropes(model, values)
        | {
            "num_key_value_heads": groups[0],
            "per_layer_config": {
                str(layer): {"num_key_value_heads": count, "head_dim": width}
                for layer, (count, width) in enumerate(zip(groups, widths))
            },
            "intermediate_size": units[0],
            "use_double_wide_mlp": units[-1] != units[0],
            "num_kv_shared_layers": shared,
            "attention_k_eq_v": not all(stored),
            "hidden_size_per_layer_input": own.count("embedding_length_per_layer_input", 0, 0),
            "vocab_size_per_layer_input": values["vocab_size"],
            "final_logit_softcapping": own.get("final_logit_softcapping") or None,
            "enable_moe_block": model.experts > 0,
            "top_k_experts": values.get("num_experts_per_tok"),
            "moe_intermediate_size": model.experts and model.same_in_all("expert_feed_forward_length"),
        }
    )


def _gpt_oss(model: _Model, values: Values) -> Values:
    return model.windows(2) | {"intermediate_size": model.same_in_all("expert_feed_forward_length")}


def _lfm2(model: _Model, values: Values) -> Values:
    model.own.refuse("attention.sliding_window", 0)
    return {
        "layer_types": [
            "full_attention" if each else "conv" for each in model.by_layer("attention.head_count_kv")
        ],
        "conv_L_cache": model.own.count("shortconv.l_cache"),
        "norm_eps": values["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


_ARCHITECTURES: dict[str, tuple[str, Callable[[_Model, Values], Values]]] = {
    "gemma2": ("gemma2", _gemma),
    "gemma3": ("gemma3_text", _gemma),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "granite": ("granite", _granite),
    "lfm2": ("lfm2", _lfm2),
    "llama": ("llama", _llama),
    "olmo2": ("olmo2", _plain),
    "phi3": ("phi3", _phi3),
    "qwen2": ("qwen2", _plain),
    "qwen3": ("qwen3", _plain),
    "qwen35": ("qwen3_5_text", _qwen3_5),
    "qwen35moe": ("qwen3_5_moe_text", _qwen3_5),
    "qwen3moe": ("qwen3_moe", _qwen3_moe),
    "smollm3": ("smollm3", _smollm3),
}
