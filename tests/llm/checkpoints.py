"""Small random checkpoints, written with NumPy alone."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

BFLOAT16 = ml_dtypes.bfloat16
LLAMA = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 1100,
}
GPT2 = {"vocab_size": 101, "n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 1100}


def small_config(model_type="llama", **settings):
    return {"model_type": model_type, **(GPT2 if model_type == "gpt2" else LLAMA), **settings}


def _llama_shapes(config):
    kind, width, mlp = config["model_type"], config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head = config.get("head_dim") or (128 if kind == "qwen3" else width // heads)
    q, kv = heads * head, (config.get("num_key_value_heads") or heads) * head
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    products = {
        "self_attn.q_proj": (q, width, attention_bias or kind == "qwen2"),
        "self_attn.k_proj": (kv, width, attention_bias or kind == "qwen2"),
        "self_attn.v_proj": (kv, width, attention_bias or kind == "qwen2"),
        "self_attn.o_proj": (width, q, attention_bias),
        "mlp.gate_proj": (mlp, width, mlp_bias),
        "mlp.up_proj": (mlp, width, mlp_bias),
        "mlp.down_proj": (width, mlp, mlp_bias),
    }
    yield "model.embed_tokens.weight", (config["vocab_size"], width)
    yield "model.norm.weight", (width,)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        yield f"{layer}.input_layernorm.weight", (width,)
        yield f"{layer}.post_attention_layernorm.weight", (width,)
        if kind == "qwen3":
            yield from ((f"{layer}.self_attn.{name}_norm.weight", (head,)) for name in "qk")
        for name, (outputs, inputs, biased) in products.items():
            yield f"{layer}.{name}.weight", (outputs, inputs)
            if biased:
                yield f"{layer}.{name}.bias", (outputs,)
    if not config.get("tie_word_embeddings"):
        yield "lm_head.weight", (config["vocab_size"], width)


def _gpt2_shapes(config):
    width = config["n_embd"]
    mlp = config.get("n_inner") or 4 * width
    modules = {"ln_f": (width,)}
    for layer in (f"h.{index}" for index in range(config["n_layer"])):
        modules |= {f"{layer}.ln_1": (width,), f"{layer}.ln_2": (width,)}
        modules |= {f"{layer}.attn.c_attn": (width, 3 * width), f"{layer}.attn.c_proj": (width, width)}
        modules |= {f"{layer}.mlp.c_fc": (width, mlp), f"{layer}.mlp.c_proj": (mlp, width)}
    yield "transformer.wte.weight", (config["vocab_size"], width)
    yield "transformer.wpe.weight", (config["n_positions"], width)
    for name, shape in modules.items():
        yield f"transformer.{name}.weight", shape
        yield f"transformer.{name}.bias", shape[-1:]
    if not config.get("tie_word_embeddings", True):
        yield "lm_head.weight", (config["vocab_size"], width)


def random_tensors(config, dtype=np.float32, seed=0):
    """Large enough that attention is sharp, so that positions and windows show in the logits."""
    rng = np.random.default_rng(seed)
    shapes = _gpt2_shapes(config) if config["model_type"] == "gpt2" else _llama_shapes(config)
    return {
        name: (rng.normal(len(shape) == 1 and name.endswith("weight"), 0.2, shape)).astype(dtype)
        for name, shape in shapes
    }


def write_checkpoint(folder, config, tensors=None, files=1):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = random_tensors(config) if tensors is None else tensors
    if files == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    places = {name: f"model-{index % files}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        part = {name: tensors[name] for name in tensors if places[name] == file}
        save_file(part, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def random_ids(count, seed=0, vocabulary=101):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


class Greedy:
    def choose(self, logits, history):
        return int(np.argmax(logits))


def greedy(engine, prompt, count):
    return engine.generate(prompt, Greedy(), count, frozenset())


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
