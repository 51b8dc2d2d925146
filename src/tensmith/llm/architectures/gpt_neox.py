"""GPT-NeoX, which Pythia is."""

import numpy as np

from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Own

PREFIX = "gpt_neox."


def logits(model: Decoder) -> Expr:
    settings = model.settings
    width, mlp_width = settings.width, settings.mlp_width
    thirds = np.arange(3 * width).reshape(settings.heads, 3, -1).swapaxes(0, 1)  # each head has all three
    head_name = "lm_head.weight" if "lm_head.weight" in model.tensors else "embed_out.weight"
    embedding, head = model.vocabulary("embed_in.weight", model.vector("final_layer_norm.weight"), head_name)
    x = model.embed(embedding)
    for index in range(settings.layers):
        layer, before = f"layers.{index}", x
        qkv = model.dense(f"{layer}.attention.query_key_value", 3 * width, width)
        normed, scale = model.layer_norm(x, f"{layer}.input_layernorm")
        q, k, v = model.heads(normed, scale, *(qkv[rows.ravel()] for rows in thirds))
        model.keep(model.rotate(k), v)
        x = model.add(x, model.attend(model.rotate(q)), model.dense(f"{layer}.attention.dense", width, width))

        source = model.still_wanted(before) if settings.parallel else x
        normed, scale = model.layer_norm(source, f"{layer}.post_attention_layernorm")
        hidden, units = model.expand(
            normed, scale, model.dense(f"{layer}.mlp.dense_h_to_4h", mlp_width, width)
        )
        down = model.dense(f"{layer}.mlp.dense_4h_to_h", width, mlp_width)
        # Every worker must add `x` itself, or only the first would need attention's allreduce.
        x = model.add(
            x, Own(model.activate(hidden), units), down, (lambda y: y) if settings.parallel else None
        )
    return model.logits(model.layer_norm(x, "final_layer_norm")[0], head)
