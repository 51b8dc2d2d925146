"""The Llama family: every architecture with RMS norms, RoPE and a gated MLP."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Finish
from tensmith.llm.architectures.experts import add_experts

PREFIX = "model."


def logits(model: Decoder) -> Expr:
    settings, final_scale = model.settings, _scale(model, "norm")
    embedding, head = model.vocabulary("embed_tokens.weight", final_scale)
    x = model.embed(embedding)
    for layer in range(settings.layers):
        x = _mlp(model, _attention(model, x, layer), layer)
    return model.logits(_norm(model, x, final_scale), head)


def _attention(model: Decoder, x: Expr, index: int) -> Expr:
    settings, layer = model.settings, f"layers.{index}"
    queries, keys = settings.heads * settings.head_width, settings.groups * settings.head_width
    sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    to_q, to_k, to_v = model.projections(f"{layer}.self_attn", sizes, "qkv_proj")
    normed, scale = _before(model, x, f"{layer}.input_layernorm")
    q, k, v = model.heads(normed, to_q, to_k, to_v, scale)
    if settings.query_key_norms == "each head":
        q = _norm(model, q, _scale(model, f"{layer}.self_attn.q_norm", settings.head_width))
        k = _norm(model, k, _scale(model, f"{layer}.self_attn.k_norm", settings.head_width))
    elif settings.query_key_norms == "all heads":
        q = model.norm_over_heads(q, _scale(model, f"{layer}.self_attn.q_norm", queries))
        k = model.norm_over_heads(k, _scale(model, f"{layer}.self_attn.k_norm", keys))
    output = model.dense(f"{layer}.self_attn.o_proj", settings.width, queries)
    finish = _after(model, f"{layer}.post_attention_layernorm")
    return model.attend(x, model.rotate(q, index), model.rotate(k, index), v, output, finish)


def _mlp(model: Decoder, x: Expr, index: int) -> Expr:
    settings, layer = model.settings, f"layers.{index}"
    norm = "post_attention_layernorm" if settings.norms == "before" else "pre_feedforward_layernorm"
    normed, scale = _before(model, x, f"{layer}.{norm}")
    if settings.experts and index in settings.experts.layers:
        return add_experts(model, x, normed, scale, layer)
    sizes = dict.fromkeys(("gate_proj", "up_proj"), settings.mlp_width)
    gate, up = (
        model.expand(normed, each, scale) for each in model.projections(f"{layer}.mlp", sizes, "gate_up_proj")
    )
    down = model.dense(f"{layer}.mlp.down_proj", settings.width, settings.mlp_width)
    return model.contract(
        x, model.activate(gate) * up, down, _after(model, f"{layer}.post_feedforward_layernorm")
    )


def _before(model: Decoder, x: Expr, norm: str) -> tuple[Expr, NDArray[np.float32] | None]:
    """What attention or an MLP reads, and the scale of its norm."""
    if model.settings.norms == "after":
        return x, None
    scale = _scale(model, norm)
    return _norm(model, x, scale), scale


def _after(model: Decoder, norm: str) -> Finish | None:
    settings = model.settings
    if settings.norms != "before":
        return partial(_norm, model, scale=_scale(model, norm))
    return None if settings.residual_scale == 1 else lambda y: y * settings.residual_scale


def _scale(model: Decoder, norm: str, size: int | None = None) -> NDArray[np.float32]:
    return model.vector(f"{norm}.weight", size) + np.float32(model.settings.norm_offset)


def _norm(model: Decoder, x: Expr, scale: NDArray[np.float32]) -> Expr:
    return lang.rms_norm(x, scale, epsilon=model.settings.epsilon)
