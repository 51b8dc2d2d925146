"""Gemma 4. Its last layers may share earlier ones' keys, and each layer may have an embedding of its own."""

import math
from functools import partial

import numpy as np

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder
from tensmith.llm.architectures.experts import Routes, mixture, read_stacks, route, sizes

PREFIX = "model."


def logits(model: Decoder) -> Expr:
    settings = model.settings
    embedding, head = model.vocabulary("embed_tokens.weight", model.scale("norm"))
    x = model.embed(embedding)
    inputs = _layer_inputs(model, x) if settings.layer_input_width else None
    for index in range(settings.layers):
        layer = f"layers.{index}"
        x = _mlp(model, _attention(model, x, index), index)
        if inputs is not None:
            gate = model.dense(f"{layer}.per_layer_input_gate", settings.layer_input_width, settings.width)
            back = model.dense(f"{layer}.per_layer_projection", settings.width, settings.layer_input_width)
            gated = model.activate(model.apply(gate, x)) * model.still_wanted(inputs[:, index])
            x += model.norm(model.apply(back, gated), f"{layer}.post_per_layer_input_norm")
        x *= model.vector(f"{layer}.layer_scalar", 1)
    return model.logits(model.norm(x, "norm"), head)


def _layer_inputs(model: Decoder, x: Expr) -> Expr:
    """`[tokens, layers, width]`."""
    settings, part = model.settings, model.shard.vocabulary
    shape, size = (x.shape[0], settings.layers, -1), settings.layers * settings.layer_input_width
    table = model.tensors.read("embed_tokens_per_layer.weight", settings.vocabulary, size)
    own = model.embed(model.matrix(table[part.start : part.stop]), settings.layer_input_width**0.5)
    projected = model.apply(model.dense("per_layer_model_projection", size, settings.width), x)
    normed = model.norm((projected * settings.width**-0.5).reshape(*shape), "per_layer_projection_norm")
    return (normed + own.reshape(*shape)) / math.sqrt(2)


def _attention(model: Decoder, x: Expr, index: int) -> Expr:
    settings, layer, parent = model.settings, f"layers.{index}", f"layers.{index}.self_attn"
    queries, keys = settings.heads * settings.head_width, settings.groups * settings.head_width
    names = ["k_proj"] if index in settings.keys_as_values else ["k_proj", "v_proj"]
    if settings.key_source(index) != index:
        model.pass_over(f"{parent}.k_", f"{parent}.v_")
        names = []
    normed, scale = model.normed(x, f"{layer}.input_layernorm")
    to_q, *to_others = model.projections(parent, {"q_proj": queries} | dict.fromkeys(names, keys))
    q, *others = model.heads(normed, scale, to_q, *to_others)
    if others:
        model.keep(model.rotate(model.norm(others[0], f"{parent}.k_norm")), model.norm(others[-1], None))
    output = model.dense(f"{parent}.o_proj", settings.width, queries)
    finish = partial(model.norm, name=f"{layer}.post_attention_layernorm")
    return model.add(x, model.attend(model.rotate(model.norm(q, f"{parent}.q_norm"))), output, finish)


def _mlp(model: Decoder, x: Expr, index: int) -> Expr:
    settings, layer = model.settings, f"layers.{index}"

    def finish(y: Expr) -> Expr:
        if settings.experts:
            y = model.norm(y, f"{layer}.post_feedforward_layernorm_1") + _experts(model, x, layer)
        return model.norm(y, f"{layer}.post_feedforward_layernorm")

    times = 2 if settings.doubles_mlps and settings.key_source(index) != index else 1
    normed, scale = model.normed(x, f"{layer}.pre_feedforward_layernorm")
    return model.add(x, *model.gated_mlp(normed, scale, f"{layer}.mlp", times * settings.mlp_width), finish)


def _experts(model: Decoder, x: Expr, layer: str) -> Expr:
    gain = model.vector(f"{layer}.router.scale") * np.float32(model.settings.width**-0.5)
    choices, shares = route(model, model.norm(x, None) * gain, f"{layer}.router.proj")
    factors = lang.const(model.vector(f"{layer}.router.per_expert_scale", sizes(model).count))
    normed, scale = model.normed(x, f"{layer}.pre_feedforward_layernorm_2")
    routes, stacks = Routes(choices, shares * factors[choices]), read_stacks(model, f"{layer}.experts")
    whole = model.over_workers(mixture(model, normed, scale, routes, stacks))
    return model.norm(whole, f"{layer}.post_feedforward_layernorm_2")
