"""How far each kind of weights moves the next token's distribution from that of `native`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.llm.engines import llama_cpp_logits

MOST_BF16_DIVERGENCE = 0.005  # rounding gives far less, and a misplaced tensor far more
_TOPICS = ("objects", "execmodel", "exceptions", "naming", "truth", "types")
_ROWS = 64  # at once, since float64 copies of all the logits would take gigabytes


@dataclass(frozen=True)
class Accuracy:
    divergence: float
    weight_bytes: int


def ordinary_text() -> str:
    """The prose of Python's language reference, which every Python has for `help`."""
    from pydoc_data.topics import topics

    paragraphs = (paragraph for topic in _TOPICS for paragraph in topics[topic].split("\n\n"))
    prose = (" ".join(each.split()) for each in paragraphs if each[:1].isalpha() and each.endswith("."))
    return "\n\n".join(dict.fromkeys(prose))


def mean_divergence(expected: NDArray[np.float32], actual: NDArray[np.float32]) -> float:
    """KL(expected || actual) in nats, from logits, averaged over positions."""
    total = 0.0
    for start in range(0, len(expected), _ROWS):
        p, q = (_log_softmax(each[start : start + _ROWS]) for each in (expected, actual))
        total += float((np.exp(p) * (p - q)).sum())
    return total / len(expected)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def measure_accuracy(
    checkpoint: Path, ids: list[int], weights: list[str], rivals: dict[str, Path], threads: int
) -> dict[str, Accuracy]:
    """Of each of our `weights`, and each of the GGUF files in `rivals`."""
    from tensmith import llm

    with llm.load(checkpoint, threads=threads) as model:
        expected = model.logits(ids)
    results = {}
    for kind in weights:
        precision = "bf16" if kind == "native" else "exact"
        with llm.load(checkpoint, weights=kind, threads=threads, precision=precision) as model:
            results[kind] = Accuracy(mean_divergence(expected, model.logits(ids)), model.weight_bytes)
    for kind, file in rivals.items():
        divergence = mean_divergence(expected, llama_cpp_logits(file, ids, threads))
        results[kind] = Accuracy(divergence, file.stat().st_size)
    return results
