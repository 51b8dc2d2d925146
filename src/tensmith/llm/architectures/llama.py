"""The Llama family: Llama, Mistral, Qwen2 and Qwen3."""

import numpy as np

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Dense

PREFIX = "model."


def logits(model: Decoder) -> Expr:
    settings, rope = model.settings, model.settings.rope
    assert rope is not None
    width, mlp_width, head_width = settings.width, settings.mlp_width, settings.head_width

    def dense(name: str, outputs: int, inputs: int) -> Dense:
        bias = model.vector(f"{name}.bias", outputs) if name.endswith(settings.biased) else None
        return Dense(model.tensors.read(f"{name}.weight", outputs, inputs), bias)

    def norm(x: Expr, scale: object) -> Expr:
        return lang.rms_norm(x, scale, epsilon=settings.epsilon)

    angles = model.positions.astype("float32")[None, :, None] * np.array(rope.frequencies, np.float32)
    cos, sin = lang.cos(angles) * rope.amplitude, lang.sin(angles) * rope.amplitude
    final_scale = model.vector("norm.weight")
    embedding, head = model.vocabulary("embed_tokens.weight", final_scale)

    x = model.embed(embedding)
    for layer in (f"layers.{index}" for index in range(settings.layers)):
        scale = model.vector(f"{layer}.input_layernorm.weight")
        q, k, v = model.heads(
            norm(x, scale),
            dense(f"{layer}.self_attn.q_proj", settings.heads * head_width, width),
            dense(f"{layer}.self_attn.k_proj", settings.groups * head_width, width),
            dense(f"{layer}.self_attn.v_proj", settings.groups * head_width, width),
            scale,
        )
        if settings.head_norms:
            q = norm(q, model.vector(f"{layer}.self_attn.q_norm.weight", head_width))
            k = norm(k, model.vector(f"{layer}.self_attn.k_norm.weight", head_width))
        q, k = lang.rotary_embedding(q, cos, sin), lang.rotary_embedding(k, cos, sin)
        x = model.attend(x, q, k, v, dense(f"{layer}.self_attn.o_proj", width, settings.heads * head_width))

        scale = model.vector(f"{layer}.post_attention_layernorm.weight")
        normed = norm(x, scale)
        gate = model.activate(model.expand(normed, dense(f"{layer}.mlp.gate_proj", mlp_width, width), scale))
        up = model.expand(normed, dense(f"{layer}.mlp.up_proj", mlp_width, width), scale)
        x = model.contract(x, gate * up, dense(f"{layer}.mlp.down_proj", width, mlp_width))
    return model.logits(norm(x, final_scale), head)
