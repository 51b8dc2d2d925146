"""Qwen3.5. Most of its layers have the gated delta rule in place of attention."""

import numpy as np

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Dense, Own
from tensmith.llm.architectures.experts import mixture, read_stacks, route
from tensmith.llm.matrices import Matrix

PREFIX = "model."
_LEAST_SQUARES = 1e-6


def logits(model: Decoder) -> Expr:
    settings = model.settings
    embedding, head = model.vocabulary("embed_tokens.weight", model.scale("norm"))
    x = model.embed(embedding)
    for index in range(settings.layers):
        layer = f"layers.{index}"
        x = _mlp(model, (_delta_rule if settings.is_recurrent(index) else _attention)(model, x, layer), layer)
    return model.logits(model.norm(x, "norm"), head)


def _attention(model: Decoder, x: Expr, layer: str) -> Expr:
    settings, parent, width = model.settings, f"{layer}.self_attn", model.settings.head_width
    queries, keys = settings.heads * width, settings.groups * width
    both, to_k, to_v = model.projections(parent, {"q_proj": 2 * queries, "k_proj": keys, "v_proj": keys})
    to_q, to_gate = (
        both[rows.ravel()] for rows in np.arange(2 * queries).reshape(-1, 2, width).swapaxes(0, 1)
    )
    normed, scale = model.normed(x, f"{layer}.input_layernorm")
    q, k, v = model.heads(normed, scale, to_q, to_k, to_v)
    gate = model.apply(to_gate.outputs(model.shard.heads, width), normed, scale)
    model.keep(model.rotate(model.norm(k, f"{parent}.k_norm")), v)
    y, columns = model.attend(model.rotate(model.norm(q, f"{parent}.q_norm")))
    output = model.dense(f"{parent}.o_proj", settings.width, queries)
    return model.add(x, Own(y * lang.sigmoid(model.still_wanted(gate)), columns), output)


def _delta_rule(model: Decoder, x: Expr, layer: str) -> Expr:
    settings, sizes, parent = model.settings, model.settings.recurrence, f"{layer}.linear_attn"
    assert sizes is not None
    keys, heads, tokens = model.shard.recurrent, sizes.heads * sizes.sharing, x.shape[0]
    own = range(keys.start * sizes.sharing, keys.stop * sizes.sharing)
    columns = range(own.start * sizes.value_width, own.stop * sizes.value_width)
    widths = (sizes.key_width, sizes.key_width, sizes.sharing * sizes.value_width)
    channels = np.concatenate(
        [
            np.arange(keys.start * width, keys.stop * width) + part * sizes.heads * sizes.key_width
            for part, width in enumerate(widths)
        ]
    )

    def dense(name: str, outputs: int) -> Dense:
        return model.dense(f"{parent}.in_proj_{name}", outputs, settings.width)

    def by_head(name: str) -> Expr:
        """Too small to gain by quantising, and a decay is sensitive to it."""
        return Matrix(dense(name, heads).outputs(own).weight, None).times(normed)

    normed, scale = model.normed(x, f"{layer}.input_layernorm")
    to_qkv, to_gate = dense("qkv", sizes.heads * sizes.channels), dense("z", heads * sizes.value_width)
    inputs, gate = model.project(normed, scale, to_qkv[channels], to_gate.outputs(columns))
    taps = model.stack(f"{parent}.conv1d.weight", sizes.heads * sizes.channels, 1, sizes.taps)
    qkv = model.activate(model.batch.convolve(model.layer, inputs, taps.astype(np.float32)[channels]))
    edge = len(keys) * sizes.key_width
    q, k = (_unit(qkv[:, start : start + edge].reshape(tokens, len(keys), -1)) for start in (0, edge))
    speeds, bias = (
        model.vector(f"{parent}.{name}", heads)[own.start : own.stop] for name in ("A_log", "dt_bias")
    )
    decays, rates = lang.exp(lang.softplus(by_head("a") + bias) * -np.exp(speeds)), lang.sigmoid(by_head("b"))
    v = qkv[:, 2 * edge :].reshape(tokens, len(own), -1)
    y = model.batch.delta_rule(model.layer, q * sizes.key_width**-0.5, k, v, decays, rates)
    y = lang.rms_norm(y, model.vector(f"{parent}.norm.weight", sizes.value_width), epsilon=settings.epsilon)
    output = model.dense(f"{parent}.out_proj", settings.width, heads * sizes.value_width)
    return model.add(x, model.mixed(Own(y.reshape(tokens, len(columns)) * lang.silu(gate), columns)), output)


def _unit(x: Expr) -> Expr:
    return x / lang.sqrt(lang.square(x).sum(-1, keepdims=True) + _LEAST_SQUARES)


def _mlp(model: Decoder, x: Expr, layer: str) -> Expr:
    (normed, scale), parent = model.normed(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp"
    if not model.settings.experts:
        return model.add(x, *model.gated_mlp(normed, scale, parent))
    (hidden, units), down = model.gated_mlp(normed, scale, f"{parent}.shared_expert")
    gate = model.tensors.read(f"{parent}.shared_expert_gate.weight", 1, model.settings.width)
    shared = model.apply(model.inputs_of(down, units), hidden) * lang.sigmoid(
        Matrix(gate, None).times(normed)
    )
    routes, stacks = route(model, normed, f"{parent}.gate"), read_stacks(model, f"{parent}.experts")
    return x + model.over_workers(mixture(model, normed, scale, routes, stacks) + shared)
