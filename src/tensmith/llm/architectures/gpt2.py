"""GPT-2."""

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Dense

PREFIX = "transformer."


def logits(model: Decoder) -> Expr:
    settings = model.settings
    width, mlp_width = settings.width, settings.mlp_width

    def dense(name: str, outputs: int, inputs: int) -> Dense:
        weight = model.tensors.read(f"{name}.weight", inputs, outputs).T
        return Dense(weight, model.vector(f"{name}.bias", outputs))

    embedding, head = model.vocabulary("wte.weight", model.vector("ln_f.weight"))
    places = lang.const(model.tensors.read("wpe.weight", settings.context_length, width))

    x = model.embed(embedding) + places[model.positions].astype("float32")
    for layer in (f"h.{index}" for index in range(settings.layers)):
        qkv, (normed, scale) = (
            dense(f"{layer}.attn.c_attn", 3 * width, width),
            model.layer_norm(x, f"{layer}.ln_1"),
        )
        to_q, to_k, to_v = (qkv.outputs(range(part, part + 1), width) for part in range(3))
        q, k, v = model.heads(normed, to_q, to_k, to_v, scale)
        x = model.attend(x, q, k, v, dense(f"{layer}.attn.c_proj", width, width))

        normed, scale = model.layer_norm(x, f"{layer}.ln_2")
        hidden = model.activate(model.expand(normed, dense(f"{layer}.mlp.c_fc", mlp_width, width), scale))
        x = model.contract(x, hidden, dense(f"{layer}.mlp.c_proj", width, mlp_width))
    return model.logits(model.layer_norm(x, "ln_f")[0], head)
