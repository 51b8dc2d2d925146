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

    def norm(x: Expr, name: str) -> Expr:
        scale, bias = model.vector(f"{name}.weight"), model.vector(f"{name}.bias")
        return lang.layer_norm(x, scale, bias, epsilon=settings.epsilon)

    embedding, head = model.vocabulary("wte.weight", model.vector("ln_f.weight"))
    places = lang.const(model.tensors.read("wpe.weight", settings.context_length, width))

    x = model.embed(embedding) + places[model.positions].astype("float32")
    for layer in (f"h.{index}" for index in range(settings.layers)):
        qkv, scale = dense(f"{layer}.attn.c_attn", 3 * width, width), model.vector(f"{layer}.ln_1.weight")
        to_q, to_k, to_v = (qkv.outputs(range(part, part + 1), width) for part in range(3))
        q, k, v = model.heads(norm(x, f"{layer}.ln_1"), to_q, to_k, to_v, scale)
        x = model.attend(x, q, k, v, dense(f"{layer}.attn.c_proj", width, width))

        up, scale = dense(f"{layer}.mlp.c_fc", mlp_width, width), model.vector(f"{layer}.ln_2.weight")
        hidden = model.activate(model.expand(norm(x, f"{layer}.ln_2"), up, scale))
        x = model.contract(x, hidden, dense(f"{layer}.mlp.c_proj", width, mlp_width))
    return model.logits(norm(x, "ln_f"), head)
