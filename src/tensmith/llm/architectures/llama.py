"""The Llama family: every architecture with RMS norms, RoPE and a gated MLP."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Finish
from tensmith.llm.architectures.experts import mixture, read_stacks, route

PREFIX = "model."


def logits(model: Decoder) -> Expr:
    embedding, head = model.vocabulary("embed_tokens.weight", model.scale("norm"))
    x = model.embed(embedding)
    for index in range(model.settings.layers):
        x = _mlp(model, attention(model, x, f"layers.{index}"), index)
    return model.logits(model.norm(x, "norm"), head)


def attention(model: Decoder, x: Expr, layer: str, sinks: NDArray[np.float32] | None = None) -> Expr:
    settings, parent = model.settings, f"{layer}.self_attn"
    queries, keys = settings.heads * settings.head_width, settings.groups * settings.head_width
    q, k, v = model.heads(*_before(model, x, f"{layer}.input_layernorm"), *model.qkv(parent))
    if settings.query_key_norms == "each head":
        q, k = model.norm(q, f"{parent}.q_norm"), model.norm(k, f"{parent}.k_norm")
    elif settings.query_key_norms == "all heads":
        q = model.norm_over_heads(q, model.scale(f"{parent}.q_norm", queries))
        k = model.norm_over_heads(k, model.scale(f"{parent}.k_norm", keys))
    model.keep(model.rotate(k), v)
    output = model.dense(f"{parent}.o_proj", settings.width, queries)
    finish = _after(model, f"{layer}.post_attention_layernorm")
    return model.add(x, model.attend(model.rotate(q), sinks), output, finish)


def _mlp(model: Decoder, x: Expr, index: int) -> Expr:
    settings, layer = model.settings, f"layers.{index}"
    norm = "post_attention_layernorm" if settings.norms == "before" else "pre_feedforward_layernorm"
    normed, scale = _before(model, x, f"{layer}.{norm}")
    if settings.experts and index in settings.experts.layers:
        is_mixtral = f"{layer}.block_sparse_moe.gate.weight" in model.tensors
        block = f"{layer}.block_sparse_moe" if is_mixtral else f"{layer}.mlp"
        routes, stacks = route(model, normed, f"{block}.gate"), read_stacks(model, f"{block}.experts")
        return x + model.over_workers(mixture(model, normed, scale, routes, stacks))
    finish = _after(model, f"{layer}.post_feedforward_layernorm")
    return model.add(x, *model.gated_mlp(normed, scale, f"{layer}.mlp"), finish)


def _before(model: Decoder, x: Expr, norm: str) -> tuple[Expr, NDArray[np.float32] | None]:
    return (x, None) if model.settings.norms == "after" else model.normed(x, norm)


def _after(model: Decoder, norm: str) -> Finish | None:
    settings = model.settings
    if settings.norms != "before":
        return partial(model.norm, name=norm)
    return None if settings.residual_scale == 1 else lambda y: y * settings.residual_scale
