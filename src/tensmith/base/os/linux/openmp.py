"""Asked to bind threads, GNU's OpenMP pins the one that loads it to the first of its places."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")


def openmp_places() -> list[set[int]]:
    """The sets of CPUs that a loaded libgomp binds its threads to. Wheels bundle it under many names."""
    if not any(map(os.environ.get, _BINDING)):
        return []
    with suppress(OSError, AttributeError):
        if found := re.search(
            r"/.*/libgomp[^/\n]*$", Path("/proc/self/maps").read_text(errors="replace"), re.M
        ):
            library = ctypes.CDLL(found[0], os.RTLD_NOLOAD)
            return [_cpus(library, place) for place in range(library.omp_get_num_places())]
    return []


def _cpus(library: ctypes.CDLL, place: int) -> set[int]:
    cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
    library.omp_get_place_proc_ids(place, cpus)
    return set(cpus)
