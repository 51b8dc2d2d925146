"""GPT-NeoX, which Pythia is."""

from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Dense

PREFIX = "gpt_neox."


def logits(model: Decoder) -> Expr:
    settings = model.settings
    width, mlp_width = settings.width, settings.mlp_width

    def every_third_head(qkv: Dense, first: int) -> Dense:
        weight = qkv.weight.reshape(settings.heads, 3, -1, width)[:, first].reshape(width, width)
        return Dense(
            weight, None if qkv.bias is None else qkv.bias.reshape(settings.heads, 3, -1)[:, first].ravel()
        )

    head_name = "lm_head.weight" if "lm_head.weight" in model.tensors else "embed_out.weight"
    embedding, head = model.vocabulary("embed_in.weight", model.vector("final_layer_norm.weight"), head_name)
    x = model.embed(embedding)
    for index in range(settings.layers):
        layer, before = f"layers.{index}", x
        qkv = model.dense(f"{layer}.attention.query_key_value", 3 * width, width)
        to_q, to_k, to_v = (every_third_head(qkv, first) for first in range(3))
        normed, scale = model.layer_norm(x, f"{layer}.input_layernorm")
        q, k, v = model.heads(normed, to_q, to_k, to_v, scale)
        output = model.dense(f"{layer}.attention.dense", width, width)
        x = model.attend(x, model.rotate(q, index), model.rotate(k, index), v, output)

        source = model.still_wanted(before) if settings.parallel else x
        normed, scale = model.layer_norm(source, f"{layer}.post_attention_layernorm")
        hidden = model.expand(normed, model.dense(f"{layer}.mlp.dense_h_to_4h", mlp_width, width), scale)
        down = model.dense(f"{layer}.mlp.dense_4h_to_h", width, mlp_width)
        # Every worker must add `x` itself, or only the first would need attention's allreduce.
        x = model.contract(x, model.activate(hidden), down, (lambda y: y) if settings.parallel else None)
    return model.logits(model.layer_norm(x, "final_layer_norm")[0], head)
