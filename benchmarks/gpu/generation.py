"""A child, like `race`: `python -m benchmarks.gpu.generation FOLDER [--small] NAME`.

It checks a Llama with random weights against `transformers`, and then counts its tokens a second.
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.gpu.race import error_of
from benchmarks.gpu.report import FORMS
from tensmith import llm
from tensmith.base.files import atomic_write

SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SMOLLM2_135M, SMALL = (49152, 576, 1536, 30, 9), (100, 96, 64, 1, 3)


def tokens_a_second(model: llm.LanguageModel, prompts: Any, count: int) -> float:
    """Of the prompts if `count` is 1, and otherwise of the replies. A thread reads each."""

    def reply(prompt: Any) -> None:
        list(model.generate_ids(prompt.tolist(), max_tokens=count, stop_at_eos=False))

    with ThreadPoolExecutor(len(prompts)) as pool:
        start = time.perf_counter()
        list(pool.map(reply, prompts))
        return float((prompts.size if count == 1 else len(prompts) * count) / (time.perf_counter() - start))


def main(folder: str, *words: str) -> None:
    name, small, rng = words[-1], "--small" in words, np.random.default_rng(0)
    sizes: dict[str, Any] = dict(zip(SIZES, SMALL if small else SMOLLM2_135M))
    rounds, prompt, reply = (1, 16, 2) if small else (3, 512, 128)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=3, tie_word_embeddings=True)
    reference, ids = (
        transformers.LlamaForCausalLM(config).eval(),
        rng.integers(config.vocab_size, size=prompt // 2),
    )
    with ExitStack() as stack, torch.no_grad():
        checkpoint = stack.enter_context(tempfile.TemporaryDirectory())
        reference.to(torch.bfloat16).save_pretrained(checkpoint)
        reference = transformers.LlamaForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        expected = reference(torch.from_numpy(ids)[None]).logits[0].numpy()
        models = {
            form: stack.enter_context(
                llm.load(checkpoint, target="cuda", cache_mb=5 if small else 500, **options)
            )
            for form, (options, _) in [*FORMS.items()][: 1 if small else None]
        }
        errors = {form: error_of(model.logits(ids.tolist()), expected) for form, model in models.items()}
        Path(folder, f"{name}.ready").touch()
        sys.stdin.read()

        def best(model: llm.LanguageModel, users: int, length: int, count: int) -> float:
            """New prompts each time, or the cache would have them."""
            batches = rng.integers(config.vocab_size, size=(rounds, users, length))
            return max(tokens_a_second(model, prompts, count) for prompts in batches)

        loads = (1, prompt, 1), (1, 1, reply), (8, 1, reply)  # as the report's columns
        rates = {form: [best(model, *load) for load in loads] for form, model in models.items()}
        with atomic_write(Path(folder, f"{name}.json")) as file:
            file.write(json.dumps({"errors": errors, "rates": rates}).encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
