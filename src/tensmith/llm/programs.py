"""Takes a worker's compiled program from the compile cache, or builds it."""

import importlib
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, BinaryIO

from tensmith.api.cache import Cache
from tensmith.api.compiling import Watch, cached_model, is_cached
from tensmith.api.model import Model
from tensmith.api.options import Options, checked_options
from tensmith.api.targets import opener_on
from tensmith.base.os import return_freed_memory
from tensmith.llm.checkpoint import Checkpoint
from tensmith.llm.stores import cache_arrays

if TYPE_CHECKING:
    from tensmith.compiler.observer import Observer


@dataclass(frozen=True)
class Variant:
    """Which of a checkpoint's programs."""

    weights: str
    precision: str
    rank: int = 0
    workers: int = 1
    # The cache's key has the target that these come to, and not their spelling.
    target: str = field(default="host", repr=False)
    device: str | None = field(default=None, repr=False)

    def cache_dtype(self, checkpoint: Checkpoint) -> str:
        is_exact = (self.weights, self.precision) == ("native", "exact") and not checkpoint.is_quantised
        return "float32" if is_exact else "float16"


def open_program(
    checkpoint: Checkpoint, digest: str, variant: Variant, threads: int | None, watch: Watch
) -> Model:
    content, options = _identity(checkpoint, digest, variant)

    def write(file: BinaryIO) -> None:
        with watch() as observer:
            _build(checkpoint, variant, options, file, observer)
            return_freed_memory()
        checkpoint.require_unchanged()

    return cached_model(content, options, threads, write, opener_on(variant.device))


def was_lost(checkpoint: Checkpoint, digest: str, variant: Variant) -> bool:
    """Whether the cache, though it is turned on, has not kept a program that was just opened."""
    return Cache().limit_bytes > 0 and not is_cached(*_identity(checkpoint, digest, variant))


def warn_of_loss() -> None:
    warnings.warn(
        "the compile cache could not keep this model, so every load will compile it again: raise "
        "TENSMITH_CACHE_MB above the model's size, and see that TENSMITH_CACHE_DIR can be written",
        stacklevel=2,
    )


def _identity(checkpoint: Checkpoint, digest: str, variant: Variant) -> tuple[str, Options]:
    donated = [each.name for each in cache_arrays(checkpoint.settings, "", variant.rank, variant.workers)]
    options = checked_options(None, variant.target, variant.precision, donate=donated, device=variant.device)
    # The digest finds changes, but could be matched on purpose: the path keeps strangers' models apart.
    return f"{checkpoint.path.resolve()} {checkpoint.adapter_folder} {digest} {variant}", options


def _build(
    checkpoint: Checkpoint, variant: Variant, options: Options, file: BinaryIO, observer: "Observer | None"
) -> None:
    from tensmith.lang.models import write_model
    from tensmith.llm.architectures.decoder import Decoder
    from tensmith.llm.coded import Repacker
    from tensmith.llm.matrices import open_quantiser
    from tensmith.llm.paging import Paging

    architecture = importlib.import_module(f"tensmith.llm.architectures.{checkpoint.settings.program}")
    with open_quantiser(variant.weights) as quantiser, Repacker() as repack:
        tensors, dtype = checkpoint.tensors(architecture.PREFIX, repack), variant.cache_dtype(checkpoint)
        decoder = Decoder(
            checkpoint.settings, tensors, quantiser, repack, dtype, variant.rank, variant.workers
        )
        function = decoder.function(architecture.logits(decoder))
    write_model(function, options, file, Paging(tensors, observer))
