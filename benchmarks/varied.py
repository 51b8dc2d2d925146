"""Inputs of several sizes for the models that are checked but not raced. Exports use the first of each."""

from collections.abc import Iterator

import numpy as np

from benchmarks.models import Feeds, feeds

NAMES = ("piper", "whisper-listener", "whisper-decoder", "t5", "detr")
WHISPER_LAYERS, WHISPER_HEADS, WHISPER_HEAD_SIZE, WHISPER_FRAMES = 4, 6, 64, 1500


def cache_names(prefix: str) -> list[str]:
    return [f"{prefix}_{kind}_{layer}" for layer in range(WHISPER_LAYERS) for kind in ("keys", "values")]


def cases(name: str) -> Iterator[Feeds]:
    random = np.random.default_rng(0)
    match name:
        case "piper":
            for length in (21, 3, 64, 131):
                yield {
                    "input": random.integers(14, 60, (1, length)),
                    "input_lengths": np.array([length]),
                    "scales": np.array([0, 1, 0], np.float32),  # no noise, so that engines can agree
                }
        case "whisper-listener":
            yield feeds("whisper")
        case "whisper-decoder":
            for batch, past, more in ((2, 5, 3), (1, 0, 4), (1, 4, 1), (1, 200, 1), (3, 17, 9)):
                yield {"input_ids": random.integers(50000, size=(batch, more))} | {
                    each: random.standard_normal((batch, WHISPER_HEADS, count, WHISPER_HEAD_SIZE), np.float32)
                    for prefix, count in (("past", past), ("heard", WHISPER_FRAMES))
                    for each in cache_names(prefix)
                }
        case "t5":  # its position buckets change at distances of 16, 32 and 64
            for batch, source, target in ((2, 9, 5), (1, 1, 1), (1, 70, 67), (3, 150, 33)):
                lengths = np.array([source, *random.integers(1, source + 1, batch - 1)])
                yield {
                    "input_ids": random.integers(32000, size=(batch, source)),
                    "attention_mask": (np.arange(source) < lengths[:, None]).astype(np.int64),
                    "decoder_input_ids": random.integers(32000, size=(batch, target)),
                }
        case "detr":
            for height, width in ((224, 320), (97, 131), (480, 640)):
                yield {"pixel_values": random.standard_normal((1, 3, height, width), np.float32)}
