"""What the tests of all that is built on the CUDA back end run under."""

import gc
import warnings

import tensmith
from tensmith.runtime.cuda.gpu import gpu_count
from tests import gpu_emulator


def held_on_gpus():
    return {kind: count for kind, count in tensmith.live_resources().items() if kind.startswith("gpu")}


def with_gpus(monkeypatch):
    """Yields the last GPU's name. Children see the same GPUs, and the test must leave nothing on them."""
    gpu_emulator.enable()
    for name, value in gpu_emulator.environment().items():
        monkeypatch.setenv(name, value)
    before = held_on_gpus()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tensmith's CUDA back end has run only under emulation")
        yield f"cuda:{gpu_count() - 1}"
    if held_on_gpus() != before:
        gc.collect()  # a traceback may hold a tensor
    assert held_on_gpus().items() <= before.items()
