"""GGUF files of random weights in the shapes of published models, quantised by llama.cpp."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import models


class Shape(NamedTuple):
    layers: int
    width: int
    mlp_width: int
    heads: int
    groups: int
    vocabulary: int
    experts: int = 0
    chosen: int = 0


SHAPES = {
    "1B": Shape(16, 2048, 8192, 32, 8, 128256),  # Llama 3.2 1B
    "1B of experts": Shape(24, 1024, 512, 16, 8, 49152, 32, 8),  # Granite 3 1B-A400M
}
KIND = "Q4_K_M"


def path(name: str) -> Path:
    """It is written on first use."""
    file = models.folder().absolute() / f"random-{name.replace(' ', '-')}-{KIND}.gguf"
    if not file.exists():
        print(f"Writing {file}", file=sys.stderr)
        file.parent.mkdir(parents=True, exist_ok=True)
        floats, partial = file.with_suffix(".floats"), file.with_suffix(".partial")
        try:
            write_random(floats, SHAPES[name])
            quantise(floats, partial, KIND)
        finally:
            floats.unlink(missing_ok=True)
        partial.replace(file)
    return file


def quantise(source: Path, target: Path, kind: str, pure: bool = False) -> None:
    """A `pure` file has one type throughout."""
    import llama_cpp as c

    c._logger.set_verbose(False)
    settings = c.llama_model_quantize_default_params()
    settings.ftype, settings.pure = getattr(c, f"LLAMA_FTYPE_MOSTLY_{kind}"), pure
    if c.llama_model_quantize(bytes(source), bytes(target), settings):
        raise RuntimeError(f"llama.cpp could not quantise {source}")


def write_random(file: Path, shape: Shape) -> None:
    import gguf

    writer, rng = gguf.GGUFWriter(file, "llama", use_temp_file=True), np.random.default_rng(0)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.groups)
    writer.add_expert_count(shape.experts)
    writer.add_expert_used_count(shape.chosen)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    width, keys = shape.width, shape.width // shape.heads * shape.groups
    stack, ending = ((shape.experts,), "_exps") if shape.experts else ((), "")
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, width)),
        **dict.fromkeys((f"ffn_gate{ending}", f"ffn_up{ending}"), (*stack, shape.mlp_width, width)),
        f"ffn_down{ending}": (*stack, width, shape.mlp_width),
        **({"ffn_gate_inp": (*stack, width)} if stack else {}),
    }
    sizes = {"token_embd": (shape.vocabulary, width), "output_norm": (width,)}
    sizes |= {f"blk.{n}.{name}": size for n in range(shape.layers) for name, size in layer.items()}
    for name, size in sizes.items():
        values = np.ones(size, np.float32) if len(size) == 1 else rng.standard_normal(size, np.float32) / 50
        writer.add_tensor(
            f"{name}.weight", values if len(size) == 1 or "_inp" in name else values.astype(np.float16)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
