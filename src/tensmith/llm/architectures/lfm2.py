"""LFM2. Most of its layers have a short gated convolution in place of attention."""

import numpy as np

from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Own

PREFIX = "model."


def logits(model: Decoder) -> Expr:
    settings = model.settings
    embedding, head = model.vocabulary("embed_tokens.weight", model.scale("embedding_norm"))
    x = model.embed(embedding)
    for index in range(settings.layers):
        layer = f"layers.{index}"
        x = (_convolution if settings.is_recurrent(index) else _attention)(model, x, layer)
        normed, scale = model.normed(x, f"{layer}.ffn_norm")
        x = model.add(x, *model.gated_mlp(normed, scale, f"{layer}.feed_forward", names=("w1", "w3", "w2")))
    return model.logits(model.norm(x, "embedding_norm"), head)


def _attention(model: Decoder, x: Expr, layer: str) -> Expr:
    settings, parent = model.settings, f"{layer}.self_attn"
    q, k, v = model.heads(*model.normed(x, f"{layer}.operator_norm"), *model.qkv(parent))
    model.keep(model.rotate(model.norm(k, f"{parent}.k_layernorm")), v)
    output = model.dense(f"{parent}.out_proj", settings.width, settings.heads * settings.head_width)
    return model.add(x, model.attend(model.rotate(model.norm(q, f"{parent}.q_layernorm"))), output)


def _convolution(model: Decoder, x: Expr, layer: str) -> Expr:
    settings, own, parent = model.settings, model.shard.recurrent, f"{layer}.conv"
    assert settings.recurrence is not None
    width, (normed, scale) = settings.width, model.normed(x, f"{layer}.operator_norm")
    whole = model.dense(f"{parent}.in_proj", 3 * width, width)
    before, after, inputs = model.project(
        normed, scale, *(whole[part * width :].outputs(own) for part in range(3))
    )
    taps = model.stack(f"{parent}.conv.weight", width, 1, settings.recurrence.taps).astype(np.float32)
    y = model.batch.convolve(model.layer, before * inputs, taps[own.start : own.stop])
    if settings.biased:
        y += model.vector(f"{parent}.conv.bias")[own.start : own.stop]
    return model.add(x, model.mixed(Own(after * y, own)), model.dense(f"{parent}.out_proj", width, width))
