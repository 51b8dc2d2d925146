"""What is raced, and the speed-up that each set of races aims for."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks import models
from benchmarks.models import Feeds
from tensmith.base.host import host_features

RIVALS = ("onnxruntime", "openvino")
RAGGED_BATCH = 32


@dataclass(frozen=True)
class Case:
    label: str
    model: str
    gflop: float | None = None
    make_feeds: Callable[[], Feeds] | None = None  # the model's own, by default
    rivals: tuple[str, ...] = RIVALS
    threads: int | None = None
    target: str = "host"
    precision: str = "exact"
    pinned: bool = True
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def is_rounded(self) -> bool:
        """Whether only Tensmith rounds its products, and the rivals stay in float32."""
        return self.precision in ("fast", "int8")

    def feeds(self) -> Feeds:
        return self.make_feeds() if self.make_feeds else models.feeds(self.model)


@dataclass(frozen=True)
class Suite:
    title: str
    cases: list[Case]
    mean: float  # the aim for the geometric mean of the speed-ups over each case's faster rival
    least: float = 0.0
    needs: str | None = None  # a CPU feature

    @property
    def can_run(self) -> bool:
        return self.needs is None or self.needs in host_features()


def _text(lengths: list[int]) -> Callable[[], Feeds]:
    return lambda: models.text_feeds(np.random.default_rng(0), lengths, max(lengths))


def _rounded(precision: str) -> list[Case]:
    return [Case(name, name, precision=precision) for name in models.NAMES]


_FLOAT = [Case(name, name, models.GFLOP[name]) for name in models.NAMES]
_BATCHED = [
    Case("resnet50, batch 8", models.BATCHED, 8 * models.GFLOP["resnet50"]),
    Case("minilm, batch 8", "minilm", 8 * models.GFLOP["minilm"], _text([128] * 8)),
]
_LENGTHS = {f"{count} tokens": [count] for count in (8, 32, 128, 384)}
_LENGTHS["ragged batch"] = np.random.default_rng(0).integers(8, 129, RAGGED_BATCH).tolist()
_AVX2 = {"rivals": ("openvino",), "target": "x86-64-v3", "environment": {"ONEDNN_MAX_CPU_ISA": "AVX2"}}

SUITES = {
    "float32": Suite("float32", _FLOAT, 1.3, 1.15),
    "one-thread": Suite("float32 on one thread", [replace(case, threads=1) for case in _FLOAT], 1.1),
    "batch": Suite("float32 at batch 8", _BATCHED, 1.1),
    "symbolic": Suite(
        "MiniLM with symbolic sizes",
        [
            Case(label, "minilm", None, _text(lengths), ("onnxruntime",), pinned=False)
            for label, lengths in _LENGTHS.items()
        ],
        1.15,
        1.0,
    ),
    "avx2": Suite("x86-64-v3", [replace(case, **_AVX2) for case in _FLOAT[:2]], 1.0, needs="avx2"),
    "bf16": Suite(
        "bf16",
        [replace(case, gflop=None, rivals=("openvino",), precision="bf16") for case in _FLOAT],
        1.1,
        needs="avx512bf16",
    ),
    "quantised": Suite("quantised models", [Case(name, name) for name in models.QUANTISED], 1.2, 1.2),
    "fast": Suite("fast, against float32", _rounded("fast"), 1.6),
    "int8": Suite("int8, against float32", _rounded("int8"), 2.2),
}
