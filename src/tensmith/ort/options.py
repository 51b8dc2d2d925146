"""Settings. Most steer parts of ONNX Runtime that Tensmith lacks, and are only kept."""

import logging
import operator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import UnsupportedError
from tensmith.ort.errors import InvalidCall, WrongSource, raised
from tensmith.ort.providers import get_all_providers, get_available_providers, get_device
from tensmith.ort.values import OrtValue
from tensmith.ort.watching import LOG

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

VERSION = "1.32.0"  # the release whose interface this follows, since programs compare it
_LOG_LEVELS = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL  # by severity

_seed: int | None = None


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class _Settings:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise raised(InvalidCall, f"there is no configuration entry {key!r}")
        return self._entries[key]


@dataclass
class SessionOptions(_Settings):
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False, compare=False)

    add_session_config_entry = _Settings._add_entry
    get_session_config_entry = _Settings._entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise UnsupportedError("ONNX Runtime's operator libraries cannot be loaded: see tensmith.te")

    def add_initializer(self, *replacements: Any) -> None:
        """Takes a name and an `OrtValue`, which replaces that initializer in the models that have one."""
        match replacements:
            case (str(name), OrtValue() as value):
                self._initializers[name] = np.asarray(value._tensor())
            case _:
                raise raised(WrongSource, "an initializer is given as a name and an OrtValue")

    def add_external_initializers(self, *replacements: Any) -> None:
        """Takes a list of names and a list of `OrtValue`s."""
        if len(replacements) != 2 or len(replacements[0]) != len(replacements[1]):
            raise raised(InvalidCall, "initializers are given as a list of names, and as many OrtValues")
        for name, value in zip(*replacements):
            self.add_initializer(name, value)


@dataclass
class RunOptions(_Settings):
    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    add_run_config_entry = _Settings._add_entry
    get_run_config_entry = _Settings._entry


def get_version_string() -> str:
    return VERSION


def get_build_info() -> str:
    return f"Tensmith, with the interface of ONNX Runtime {VERSION}"


def set_seed(seed: int) -> None:
    """Sessions that are made from now on draw from this, in random operators with no seed of their own."""
    global _seed
    _seed = operator.index(seed)


def current_seed() -> int | None:
    return _seed


def set_default_logger_severity(level: int) -> None:
    """Set the level of the logger "tensmith.ort": 0 logs everything, and 4 only what is fatal."""
    LOG.setLevel(_LOG_LEVELS[min(max(level, 0), len(_LOG_LEVELS) - 1)])


def set_default_logger_verbosity(level: int) -> None:
    """Tensmith's log has no finer levels."""


def disable_telemetry_events() -> None:
    """Tensmith sends none."""


enable_telemetry_events = disable_telemetry_events


def preload_dlls(*libraries: object, **choices: object) -> None:
    """Tensmith needs only a GPU's driver."""
