"""The GPUs that have names, and the device that runs their code."""

from tensmith.backends.cuda.gpus import GPUS
from tensmith.base.errors import UnsupportedError
from tensmith.base.target import KIB, Target
from tensmith.runtime.cuda.device import CudaDevice
from tensmith.runtime.cuda.gpu import describe_gpu, ordinal_of

TARGETS = [gpu.target for gpu in GPUS]


def at_hand(name: str | None) -> Target:
    """What "cuda" stands for: the newest target that the GPU of this name runs."""
    found = describe_gpu(ordinal_of(name))
    for gpu in reversed(GPUS):
        if gpu.capability <= found.capability and gpu.shared_kib * KIB <= found.shared_bytes:
            return gpu.target
    raise UnsupportedError(f"Tensmith needs a GPU of sm_80 (Ampere) or newer, but {found}")


def device(target: Target, name: str | None = None) -> CudaDevice:
    return CudaDevice(ordinal_of(name))
