"""Divides a host's cores among its workers."""

import os
from pathlib import Path

from tensmith.base.host import default_threads


def thread_share(workers: int, requested: int | None) -> int:
    return requested or max(default_threads() // workers, 1)


def worker_environment(workers: int, requested: int | None) -> dict[str, str]:
    """This process's environment, with a limit for NumPy's BLAS, which starts its threads on import."""
    return {"OPENBLAS_NUM_THREADS": str(thread_share(workers, requested))} | dict(os.environ)


def claim_cores(index: int, workers: int, threads: int) -> None:
    """Make `threads` this process's default, on CPUs of its own if there are enough for all `workers`."""
    os.environ["TENSMITH_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(threads)
    cpus = os.sched_getaffinity(0)
    if workers > 1 and workers * threads <= len(cpus):
        ordered = sorted(cpus, key=_place)
        os.sched_setaffinity(0, ordered[index * len(cpus) // workers : (index + 1) * len(cpus) // workers])


def _place(cpu: int) -> tuple[int, ...]:
    """Sorts a core's hardware threads together, and a socket's cores. Linux numbers them far apart."""
    folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        return (*(int((folder / name).read_text()) for name in ("physical_package_id", "core_id")), cpu)
    except (OSError, ValueError):
        return 0, cpu, cpu
