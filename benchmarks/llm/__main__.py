"""Races text generation against llama.cpp, and prints the results as Markdown."""

import argparse
import json
import shlex
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.arguments import positive
from benchmarks.llm import gguf_files, report, shapes, speed
from benchmarks.llm.accuracy import MOST_BF16_DIVERGENCE, measure_accuracy, ordinary_text
from benchmarks.llm.engines import RIVALS, Work, llama_cpp_features
from tensmith.base.host import default_threads, host_target
from tensmith.base.os import cpu_name
from tensmith.llm.checkpoint import locate

PARTS = ("accuracy", "decode", "prefill", "users", "server", "workers", "first-token", "gguf")
DECODED, PREFILLED, USERS = 128, 512, 8


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.llm", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--weights", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama checkpoint")
    parser.add_argument("--threads", type=positive, default=default_threads())
    parser.add_argument("--rounds", type=positive, default=11)
    parser.add_argument("--text", type=Path, metavar="FILE", help="in place of Python's documentation")
    parser.add_argument("--tokens", type=positive, default=2000, help="how much of the text to judge by")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    return parser.parse_args()


def text_ids(checkpoint: Path, options: argparse.Namespace) -> list[int]:
    text = options.text.read_text() if options.text else ordinary_text()
    ids = Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(text).ids
    if len(ids) < (needed := max(options.tokens, PREFILLED)):
        sys.exit(f"the text has {len(ids)} tokens, and {needed} are needed")
    return ids


def run_part(part: str, checkpoint: Path, options: argparse.Namespace) -> tuple[dict[str, Any], str]:
    """The figures for each kind of weights, and their table."""
    ids, kinds, threads, rounds = (
        text_ids(checkpoint, options),
        options.weights,
        options.threads,
        options.rounds,
    )
    decoding, prefilling = Work(ids[:1], DECODED), Work(ids[:PREFILLED], 1)

    def file(kind: str) -> Path:
        return gguf_files.path(options.model, checkpoint, kind)

    if part == "accuracy":
        rivals = {
            name: file(name) for kind in kinds for name in gguf_files.KINDS if name.startswith(RIVALS[kind])
        }
        results = measure_accuracy(checkpoint, ids[: options.tokens], kinds, rivals, threads)
        return results, report.accuracy(results)
    if part == "gguf":
        works = {"decoding": Work(ids[:1], DECODED // 4), "prefilling": Work(ids[: PREFILLED // 2], 1)}
        duels = {
            f"{name}, {verb} {work.tokens}": speed.on_one_file(shapes.path(name), work, threads, rounds)
            for name in shapes.SHAPES
            for verb, work in works.items()
        }
        return duels, report.against_llama_cpp(f"The same {shapes.KIND} file", duels)
    if part == "workers":
        duels = {kind: speed.against_one_worker(checkpoint, kind, decoding, rounds) for kind in kinds}
        return duels, report.workers(duels)
    if part == "first-token":
        seconds = {kind: speed.first_token_seconds(options.model, kind, threads, rounds) for kind in kinds}
        return seconds, report.first_token(seconds)
    if part in ("users", "server"):
        work, over_http = Work(ids[:1], DECODED, USERS), part == "server"
        duels = {
            kind: speed.with_many_users(
                checkpoint, kind, file(RIVALS[kind]), work, threads, rounds, over_http
            )
            for kind in kinds
        }
        return duels, report.against_llama_cpp(
            f"{USERS} users decoding{' over HTTP' * over_http}", duels, 1.8
        )
    work, verb = (decoding, "Decoding") if part == "decode" else (prefilling, "Prefilling")
    duels = {
        kind: speed.against_llama_cpp(checkpoint, kind, file(RIVALS[kind]), work, threads, rounds)
        for kind in kinds
    }
    return duels, report.against_llama_cpp(f"{verb} {work.tokens} tokens", duels)


def main() -> None:
    options = parse_options()
    checkpoint = locate(options.model)
    setting = {
        "command": shlex.join(["python", "-m", "benchmarks.llm", *sys.argv[1:]]),
        "model": options.model,
        "cpu": cpu_name(),
        "target": host_target().name,
        "threads": options.threads,
        "rounds": options.rounds,
        "versions": ", ".join(f"{name} {version(name)}" for name in ("tensmith", "llama-cpp-python")),
        "llama.cpp's build": llama_cpp_features(),
    }
    print("\n".join(f"- {name}: {value}" for name, value in setting.items()))
    figures: dict[str, Any] = {"setting": setting}
    for part in options.parts:
        figures[part], text = run_part(part, checkpoint, options)
        print(f"\n{text}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2, default=asdict) + "\n")
    if (bf16 := figures.get("accuracy", {}).get("BF16")) and not bf16.divergence <= MOST_BF16_DIVERGENCE:
        sys.exit("the engines disagree on the unquantised weights, so they are not running the same model")


if __name__ == "__main__":
    main()
