"""The few functions of the C library that the runtime needs."""

import ctypes
import os
import platform
from ctypes import c_int, c_int64, c_size_t, c_uint, c_void_p
from functools import cache

_SIGNATURES = {
    "mmap": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64),
    "munmap": (c_int, c_void_p, c_size_t),
    "mprotect": (c_int, c_void_p, c_size_t, c_int),
    "madvise": (c_int, c_void_p, c_size_t, c_int),
    "free": (None, c_void_p),
    "sem_init": (c_int, c_void_p, c_int, c_uint),
    "pthread_create": (c_int, c_void_p, c_void_p, c_void_p, c_void_p),
    "pthread_join": (c_int, c_void_p, c_void_p),
    "pthread_getcpuclockid": (c_int, c_void_p, c_void_p),
    "pthread_setaffinity_np": (c_int, c_void_p, c_size_t, c_void_p),
    "pthread_setname_np": (c_int, c_void_p, ctypes.c_char_p),
}
_SYSTEM_CALLS = {
    "arch_prctl": {"x86_64": 158},
    "futex": {"x86_64": 202, "aarch64": 98},
    "perf_event_open": {"x86_64": 298, "aarch64": 241},
}


@cache
def libc() -> ctypes.CDLL:
    """Opened at first use, so that an unsupported host can import the package and be told why not."""
    library = ctypes.CDLL(None, use_errno=True)
    for name, (returns, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = returns, parameters
    return library


def function_address(name: str) -> int:
    return ctypes.cast(getattr(libc(), name), c_void_p).value or 0


def last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def system_call_number(name: str) -> int:
    """For a call that the C library does not wrap."""
    return _SYSTEM_CALLS[name][platform.machine()]
