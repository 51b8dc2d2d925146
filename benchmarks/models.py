"""The benchmark models and their inputs. `python -m benchmarks.models` fetches them all."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import platformdirs
from numpy.typing import NDArray

Feeds = dict[str, NDArray[np.generic]]

NAMES = ("resnet50", "mobilenetv2", "minilm", "bert", "vit", "gpt2", "whisper")
QUANTISED = {"minilm-int8": "minilm", "resnet50-qdq": "resnet50"}  # each with the float model that it rounds
BATCHED = "resnet50-batch8"  # exported apart, since an export fixes the batch

# Counted from each architecture, so that no engine's own accounting sets its share of the peak.
GFLOP = {
    "resnet50": 8.2,
    "mobilenetv2": 0.6,
    "minilm": 2.9,
    "bert": 22.3,
    "vit": 35.1,
    "gpt2": 16.0,
    "whisper": 36.9,
}

ROOT = Path(__file__).parent.parent
BERT_VOCABULARY = 30522
GPT2_VOCABULARY = 50257


def folder() -> Path:
    return Path(
        os.environ.get("TENSMITH_BENCHMARK_DIR") or platformdirs.user_cache_dir("tensmith-benchmarks")
    )


def path(name: str) -> Path:
    """The model's ONNX file, which is downloaded or exported on first use."""
    file = folder().absolute() / f"{name}.onnx"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        print(f"Fetching {name} into {file.parent}", file=sys.stderr)
        # In its own process, so that PyTorch's memory and threads are gone before anything is timed.
        command = [sys.executable, "-m", "benchmarks.export", name, str(file)]
        subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)
    return file


def feeds(name: str, seed: int = 0) -> Feeds:
    """Inputs at the benchmark's shapes, the same on every call."""
    random = np.random.default_rng(seed)
    match QUANTISED.get(name, name):
        case "resnet50-batch8":
            return {"pixel_values": random.standard_normal((8, 3, 224, 224), np.float32)}
        case "resnet50" | "mobilenetv2" | "vit":
            return {"pixel_values": random.standard_normal((1, 3, 224, 224), np.float32)}
        case "minilm" | "bert":
            return text_feeds(random, [128], 128)
        case "gpt2":
            return {"input_ids": random.integers(GPT2_VOCABULARY, size=(1, 64))}
        case "whisper":
            return {"input_features": random.standard_normal((1, 80, 3000), np.float32)}
    raise ValueError(f"unknown model {name!r}: choose from {', '.join(NAMES)}")


def text_feeds(random: np.random.Generator, lengths: list[int], width: int) -> Feeds:
    """A batch for a BERT-like model: one row of random tokens for each length, padded to `width`."""
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    return {
        "input_ids": random.integers(BERT_VOCABULARY, size=mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }


if __name__ == "__main__":
    for model in sys.argv[1:] or NAMES:
        print(path(model))
