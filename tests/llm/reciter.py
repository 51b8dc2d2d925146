"""A Llama checkpoint that recites one line, so that a test knows every token that it will make."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.llm import tiny_tokenizers as tiny

TOKENS = ["▁the", "▁sky", "<0xF0>", "<0x9F>", "<0xA6>", "<0x8A>", "▁s", "u", "b", "</s>"]
IDS = list(map(tiny.byte_fallback().token_to_id, TOKENS))
TEXT = " the sky🦊 sub"
VOCABULARY, _WIDTH = 288, 32  # more ids than the tokenizer has, as in many checkpoints


def shared(tmp_path_factory, tokenizer=True, chat_template=tiny.TEMPLATE):
    """Always the same folder, since another would be compiled again. Its other files are made afresh."""
    folder = tmp_path_factory.getbasetemp() / "reciter"
    if not folder.exists():
        save(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).unlink(missing_ok=True)
    return tiny.save(tiny.byte_fallback(), folder, chat_template=chat_template) if tokenizer else folder


def save(folder, context_length=20_000):
    """Its layer adds nothing. Each token of the line predicts the next, and any other token the first."""
    embedding, head = np.zeros((2, VOCABULARY, _WIDTH), np.float32)
    embedding[:, 0] = 1
    embedding[IDS[:-1]] = np.eye(_WIDTH)[1 : len(IDS)]
    head[IDS] = np.eye(_WIDTH)[: len(IDS)]
    tensors = {"model.embed_tokens.weight": embedding, "lm_head.weight": head}
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        tensors[f"model.{name}.weight"] = np.ones(_WIDTH, np.float32)
    for name in (*(f"self_attn.{each}" for each in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros((_WIDTH, _WIDTH), np.float32)
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": context_length,
        "eos_token_id": tiny.EOS,
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return tiny.save(tiny.byte_fallback(), folder, chat_template=tiny.TEMPLATE)
