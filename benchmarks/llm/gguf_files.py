"""Writes a Llama checkpoint in llama.cpp's format."""

import json
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (safetensors finds bfloat16 by its name)
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from benchmarks import models

# The types of the layers' matrices, and of the embedding. llama.cpp's own quantiser makes the last mix.
KINDS = {
    "BF16": ("BF16", "BF16"),
    "Q8_0": ("Q8_0", "Q8_0"),
    "Q4_0": ("Q4_0", "Q4_0"),
    "Q4_0+Q8_0": ("Q4_0", "Q8_0"),
}


def path(name: str, checkpoint: Path, kind: str) -> Path:
    """The GGUF file of the model called `name`, which is written on first use."""
    file = models.folder().absolute() / f"{name.strip('/').replace('/', '--')}-{kind}.gguf"
    if not file.exists():
        print(f"Writing {file}", file=sys.stderr)
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial")
        _write(checkpoint, partial, kind)
        partial.replace(file)
    return file


def _write(checkpoint: Path, file: Path, kind: str) -> None:
    import gguf

    config = json.loads((checkpoint / "config.json").read_text())
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if config["model_type"] != "llama" or rope.get("rope_type", rope.get("type", "default")) != "default":
        sys.exit("only a Llama checkpoint with unscaled rotary positions can be written for llama.cpp")
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    width = config.get("head_dim") or config["hidden_size"] // heads

    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads", heads))
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10000))
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")  # both engines are given ids, and the file's size is its weights'

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    in_layers, in_embedding = (gguf.GGMLQuantizationType[each] for each in KINDS[kind])
    for shard in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(shard, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118  (it is not a dict)
                array = tensors.get_tensor(name).astype(np.float32)
                if ".q_proj." in name or ".k_proj." in name:
                    array = _pair_rows(array, width)
                theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
                if array.ndim == 1:
                    writer.add_tensor(theirs, array)
                else:
                    stored = in_layers if ".layers." in name else in_embedding
                    writer.add_tensor(theirs, gguf.quantize(array, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_rows(array: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """llama.cpp rotates neighbouring elements of a head, where the checkpoint pairs its two halves."""
    order = np.arange(len(array)).reshape(-1, 2, width // 2).transpose(0, 2, 1)
    return array[order.ravel()]
