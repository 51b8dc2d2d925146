"""What this machine is, and how much of it the process may use."""

import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.base.target import EXTENSIONS, KIB, LEVELS, Target

_ROOT = Path("/")
_ARCHITECTURES = {"x86_64": "x86-64", "aarch64": "aarch64"}
# Linux's names for CPU features, where they differ from LLVM's.
_LLVM_FEATURES = {
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
    "bmi1": "bmi",
    "abm": "lzcnt",
    "avx_vnni": "avxvnni",
    "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16",
    "asimddp": "dotprod",
}
_ARM_PARTS = {
    "0xd03": "cortex-a53",
    "0xd08": "cortex-a72",
    "0xd0b": "cortex-a76",
    "0xd0c": "neoverse-n1",
    "0xd40": "neoverse-v1",
    "0xd49": "neoverse-n2",
    "0xd4f": "neoverse-v2",
}
# Newest first: each is told from its elders by a feature that it introduced.
_INTEL_GENERATIONS = (
    ("avx512_fp16", "sapphirerapids"),
    ("avx512_vbmi2", "icelake-server"),
    ("avx512f", "skylake-avx512"),
    ("avx_vnni", "alderlake"),
    ("clflushopt", "skylake"),
    ("avx2", "haswell"),
)


def require_supported_host() -> None:
    system, machine = platform.system(), platform.machine()
    if system != "Linux" or machine not in _ARCHITECTURES or sys.maxsize < 2**32:
        advice = "; on Windows, use WSL2" if system == "Windows" else ""
        raise UnsupportedError(
            f"Tensmith needs 64-bit Python on Linux, on x86-64 or aarch64, but this is {system} "
            f"on {machine}{advice}"
        )


def host_features() -> frozenset[str]:
    """The CPU's features, by their LLVM names."""
    fields = _cpu_fields()
    flags = fields.get("flags", fields.get("Features", "")).split()
    return frozenset(_LLVM_FEATURES.get(flag, flag) for flag in flags)


def host_level() -> Target:
    """The highest of `LEVELS` that this CPU runs."""
    require_supported_host()
    architecture, features = _ARCHITECTURES[platform.machine()], host_features()
    levels = (level for level in reversed(LEVELS.values()) if level.architecture == architecture)
    return next(level for level in levels if features.issuperset(level.features))


@cache
def host_target() -> Target:
    """The host's level, with its own dot products, cache sizes and scheduling model."""
    level, caches = host_level(), _cache_sizes()
    usable = (name for name, base in EXTENSIONS.items() if base is None or base in level.features)
    return replace(
        level,
        features=(*level.features, *filter(host_features().__contains__, usable)),
        l1_bytes=caches.get("1", level.l1_bytes),
        l2_bytes=caches.get("2", level.l2_bytes),
        tune=_tune_name(),
    )


def cpu_name() -> str:
    return _cpu_fields().get("model name") or f"{platform.machine()} ({_tune_name()})"


def last_level_cache_bytes() -> int:
    """The size of all the outermost caches together, of which a chiplet CPU has several; 0 if unknown."""
    sizes = _cache_sizes()
    if not sizes:
        return 0
    folders = (_ROOT / "sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*")
    sharers = {_read(each / "shared_cpu_list") for each in folders if _read(each / "level") == max(sizes)}
    return sizes[max(sizes)] * len(sharers)


def default_threads() -> int:
    """`TENSMITH_NUM_THREADS`, else `OMP_NUM_THREADS`, else the usable cores."""
    if text := os.environ.get("TENSMITH_NUM_THREADS", "").strip():
        if not text.isdecimal() or int(text) < 1:
            raise InputError(f"TENSMITH_NUM_THREADS must be a positive integer, not {text!r}")
        return int(text)
    # This one is shared with other libraries, so a value that means nothing here is no error.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) > 0 else usable_cores()


def usable_cores() -> int:
    """The cores that affinity and cgroup quotas allow."""
    require_supported_host()
    cores = len(os.sched_getaffinity(os.getpid()))  # the caller alone may be pinned
    for group in _control_groups("cpu"):
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or version_1).partition(" ")
        if quota.isdecimal() and period.isdecimal():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def usable_memory() -> int:
    """The bytes that the machine and cgroup limits allow. Touching more gets the process killed."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            limits.append(int(limit))
    return min(limits)


def spare_memory() -> int:
    """The bytes that this process can take beyond what it has, and still leave the machine some."""
    usable = usable_memory()
    figures = _read(_ROOT / "proc/meminfo") + _read(_ROOT / "proc/self/status")
    kilobytes = dict(re.findall(r"(MemAvailable|RssAnon):\s*(\d+) kB", figures))
    spare = usable - 1024 * int(kilobytes.get("RssAnon", 0))
    if "MemAvailable" in kilobytes:
        spare = min(spare, 1024 * int(kilobytes["MemAvailable"]))
    return max(spare - min(usable // 10, 1 << 30), 0)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


@cache
def _cpu_fields() -> dict[str, str]:
    """The first processor's entry. Reading all of them is slow on a large machine."""
    fields = {}
    with suppress(OSError), open(_ROOT / "proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            name, colon, value = line.partition(":")
            if not colon:
                break
            fields[name.strip()] = value.strip()
    return fields


def _cache_sizes() -> dict[str, int]:
    sizes = {}
    for folder in (_ROOT / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        kib = _read(folder / "size").removesuffix("K")
        if _read(folder / "type") != "Instruction" and kib.isdecimal() and int(kib) > 0:
            sizes[_read(folder / "level")] = int(kib) * KIB
    return sizes


def _tune_name() -> str:
    fields, features = _cpu_fields(), host_features()
    if fields.get("vendor_id") == "GenuineIntel":
        return next((name for feature, name in _INTEL_GENERATIONS if feature in features), "generic")
    if fields.get("vendor_id") == "AuthenticAMD":
        family = int(fields.get("cpu family", "0"))
        if family == 25:
            return "znver4" if "avx512f" in features else "znver3"
        return "znver5" if family > 25 else "znver2" if family == 23 else "generic"
    if fields.get("CPU implementer") == "0x41":
        return _ARM_PARTS.get(fields.get("CPU part", ""), "generic")
    return "generic"


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups and their ancestors, any of which may set a limit."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            mount = _ROOT / "sys/fs/cgroup" / (controllers and controller)
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))
