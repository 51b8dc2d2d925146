"""The generations of GPU that have names, from NVIDIA's table of compute capabilities."""

from dataclasses import dataclass

from tensmith.base.host import host_level
from tensmith.base.target import KIB, Target

WARP = 32  # threads
MOST_THREADS = 1024  # in a block
VECTOR_BYTES = 16  # of the widest load. Every buffer that a kernel is given starts at a multiple


@dataclass(frozen=True)
class Gpu:
    capability: int
    multiprocessors: int  # of a common large GPU. It affects speed alone
    shared_kib: int  # the most that a block may have
    l2_mib: int

    @property
    def target(self) -> Target:
        """Its features are the capability, and the architecture of the host that launches the kernels."""
        name = f"sm_{self.capability}"
        features, caches = (name, host_level().architecture), (self.shared_kib * KIB, self.l2_mib * KIB**2)
        return Target(f"cuda:{name}", "cuda", features, VECTOR_BYTES, 255, *caches)


GPUS = (
    Gpu(80, 108, 163, 40),
    Gpu(86, 84, 99, 6),
    Gpu(87, 16, 163, 4),
    Gpu(89, 128, 99, 72),
    Gpu(90, 132, 227, 50),
    Gpu(100, 148, 227, 126),
    Gpu(103, 148, 227, 126),
    Gpu(110, 20, 227, 32),
    Gpu(120, 170, 99, 96),
    Gpu(121, 48, 99, 24),
)


def gpu_of(target: Target) -> Gpu:
    return next(gpu for gpu in GPUS if f"sm_{gpu.capability}" == target.features[0])
