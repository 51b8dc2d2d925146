"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU, whose weights may be MXFP4."""

import numpy as np

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Dense
from tensmith.llm.architectures.experts import Stacks, mixture, route, sizes
from tensmith.llm.architectures.llama import attention
from tensmith.llm.coded import Stored
from tensmith.ops.block_formats import PAIRED_MXFP4

PREFIX = "model."


def logits(model: Decoder) -> Expr:
    settings = model.settings
    assert settings.swiglu is not None
    steepness, limit = settings.swiglu

    def gated(gate: Expr, up: Expr) -> Expr:
        gate = lang.minimum(gate, limit)
        return (lang.clip(up, -limit, limit) + 1) * (gate * lang.sigmoid(gate * steepness))

    embedding, head = model.vocabulary("embed_tokens.weight", model.scale("norm"))
    x = model.embed(embedding)
    for layer in (f"layers.{index}" for index in range(settings.layers)):
        x = attention(model, x, layer, model.vector(f"{layer}.self_attn.sinks", settings.heads))
        normed, scale = model.normed(x, f"{layer}.post_attention_layernorm")
        routes = route(model, normed, f"{layer}.mlp.router", biased=True)
        stacks = _stacks(model, f"{layer}.mlp.experts")
        x += model.over_workers(mixture(model, normed, scale, routes, stacks, gated))
    return model.logits(model.norm(x, "norm"), head)


def _stacks(model: Decoder, parent: str) -> Stacks:
    count, units, width, tensors = sizes(model).count, sizes(model).width, model.settings.width, model.tensors
    is_parted = f"{parent}.gate_proj" in tensors  # as in GGUF

    def weight(name: str, outputs: int, inputs: int) -> Stored:
        if is_parted:
            return model.stack(name, count, outputs, inputs)
        if f"{name}_blocks" not in tensors:
            return np.asarray(tensors.read(name, count, inputs, outputs)).swapaxes(1, 2).reshape(-1, inputs)
        exponents = tensors.read_bytes(f"{name}_scales", count, outputs, inputs // PAIRED_MXFP4.elements)
        codes = tensors.read_bytes(f"{name}_blocks", *exponents.shape, PAIRED_MXFP4.size - 1)
        blocks = np.concatenate([exponents[..., None], codes], -1)
        return model.repack(PAIRED_MXFP4, blocks.reshape(count * outputs, -1))

    def layer(name: str, outputs: int, inputs: int) -> Dense:
        bias = model.stack(f"{parent}.{name}_bias", count, outputs).astype(np.float32)
        return Dense(weight(f"{parent}.{name}", outputs, inputs), bias.ravel())

    if is_parted:
        gate, up = layer("gate_proj", units, width), layer("up_proj", units, width)
    else:
        both = layer("gate_up_proj", 2 * units, width)
        gate, up = both[::2], both[1::2]
    return Stacks(gate, up, layer("down_proj", width, units))
