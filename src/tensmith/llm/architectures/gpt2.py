"""GPT-2."""

import numpy as np

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Dense, Own

PREFIX = "transformer."


def logits(model: Decoder) -> Expr:
    settings = model.settings
    width, mlp_width = settings.width, settings.mlp_width

    def dense(name: str, outputs: int, inputs: int) -> Dense:
        weight = np.asarray(model.tensors.read(f"{name}.weight", inputs, outputs)).T
        return Dense(weight, model.vector(f"{name}.bias", outputs))

    embedding, head = model.vocabulary("wte.weight", model.vector("ln_f.weight"))
    places = lang.const(model.tensors.read("wpe.weight", settings.context_length, width))

    x = model.embed(embedding) + places[model.batch.positions].astype("float32")
    for layer in (f"h.{index}" for index in range(settings.layers)):
        qkv, (normed, scale) = (
            dense(f"{layer}.attn.c_attn", 3 * width, width),
            model.layer_norm(x, f"{layer}.ln_1"),
        )
        to_q, to_k, to_v = (qkv.outputs(range(part, part + 1), width) for part in range(3))
        q, k, v = model.heads(normed, scale, to_q, to_k, to_v)
        model.keep(k, v)
        x = model.add(x, model.attend(q), dense(f"{layer}.attn.c_proj", width, width))

        to_hidden = dense(f"{layer}.mlp.c_fc", mlp_width, width)
        hidden, units = model.expand(*model.layer_norm(x, f"{layer}.ln_2"), to_hidden)
        x = model.add(x, Own(model.activate(hidden), units), dense(f"{layer}.mlp.c_proj", width, mlp_width))
    return model.logits(model.layer_norm(x, "ln_f")[0], head)
