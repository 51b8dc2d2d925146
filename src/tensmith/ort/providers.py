"""Execution providers: which this machine has, and which device a session's list of them asks for."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tensmith.base.errors import TensmithError
from tensmith.ort.errors import MissingInput, raised
from tensmith.runtime.cuda.gpu import DRIVER_VERSION, driver_version

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None


def get_all_providers() -> list[str]:
    return [CUDA_PROVIDER, CPU_PROVIDER]


def get_available_providers() -> list[str]:
    """It does not start the driver, since a process that forked after that could use no GPU."""
    try:
        return get_all_providers() if driver_version() >= DRIVER_VERSION else [CPU_PROVIDER]
    except TensmithError:
        return [CPU_PROVIDER]


def get_device() -> str:
    return "GPU" if CUDA_PROVIDER in get_available_providers() else "CPU"


def wanted_device(providers: Providers, provider_options: object) -> str:
    """The first provider that Tensmith has takes the whole model. With none, the CPU does."""
    listed = [providers] if isinstance(providers, str) else [*(providers or ())]
    pairs = [(each, {}) if isinstance(each, str) else each for each in listed]
    if listed and provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(listed):
            raise raised(MissingInput, "provider_options must be a list, with a dict for each provider")
        pairs = [(name, own or options) for (name, own), options in zip(pairs, provider_options)]
    known = [(name, options) for name, options in pairs if name in get_all_providers()]
    first, options = known[0] if known else (CPU_PROVIDER, {})
    for name in (name for name, _ in pairs if name not in get_all_providers()):
        warnings.warn(f"the provider {name!r} is not available; using {first}", stacklevel=3)
    if first == CPU_PROVIDER:
        return "cpu"
    if not isinstance(options, Mapping) or not (number := str(options.get("device_id", 0))).isdecimal():
        raise raised(MissingInput, f"{CUDA_PROVIDER} takes options like {{'device_id': 0}}, not {options!r}")
    return f"cuda:{int(number)}"


def options_on(device: str) -> dict[str, dict[str, str]]:
    """A session's providers in order, each with its options."""
    gpu = {} if device == "cpu" else {CUDA_PROVIDER: {"device_id": device.removeprefix("cuda:")}}
    return {**gpu, CPU_PROVIDER: {}}
