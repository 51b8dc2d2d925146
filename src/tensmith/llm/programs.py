"""Takes a worker's compiled program from the compile cache, or builds it."""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, BinaryIO

from tensmith.api.compiling import Watch, cached_model
from tensmith.api.model import Model
from tensmith.api.options import Options, checked_options
from tensmith.llm.checkpoint import Checkpoint
from tensmith.llm.steps import cache_names

if TYPE_CHECKING:
    from tensmith.compiler.observer import Observer


@dataclass(frozen=True)
class Variant:
    """Which of a checkpoint's programs."""

    weights: str
    precision: str
    rank: int = 0
    workers: int = 1


def open_program(
    checkpoint: Checkpoint, digest: str, variant: Variant, threads: int | None, watch: Watch
) -> Model:
    options = checked_options(None, "host", variant.precision, donate=cache_names(checkpoint.settings.layers))

    def write(file: BinaryIO) -> None:
        with watch() as observer:
            _build(checkpoint, variant, options, file, observer)
        checkpoint.require_unchanged()

    # The digest finds changes, but could be matched on purpose: the folder keeps strangers' models apart.
    return cached_model(f"{checkpoint.folder.resolve()} {digest} {variant}", options, threads, write)


def _build(
    checkpoint: Checkpoint, variant: Variant, options: Options, file: BinaryIO, observer: "Observer | None"
) -> None:
    from tensmith.lang.models import write_model
    from tensmith.llm.architectures.decoder import Decoder
    from tensmith.llm.matrices import open_quantiser
    from tensmith.llm.tensor_files import Tensors

    architecture = importlib.import_module(f"tensmith.llm.architectures.{checkpoint.settings.program}")
    tensors = Tensors(checkpoint.files, architecture.PREFIX)
    cache_dtype = "float32" if (variant.weights, variant.precision) == ("native", "exact") else "float16"
    with open_quantiser(variant.weights) as quantiser:
        decoder = Decoder(checkpoint.settings, tensors, quantiser, cache_dtype, variant.rank, variant.workers)
        function = decoder.function(architecture.logits(decoder))
    write_model(function, options, file, observer)
