"""ONNX Runtime's inference interface: `import tensmith.ort as ort`."""

import importlib
import sys
from types import ModuleType

from tensmith.ort import capi, real_package
from tensmith.ort.allocators import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
)
from tensmith.ort.descriptions import ModelMetadata, NodeArg
from tensmith.ort.installing import Finder, install
from tensmith.ort.options import (
    VERSION,
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from tensmith.ort.session import InferenceSession
from tensmith.ort.values import IOBinding, OrtDevice, OrtValue

__version__ = VERSION

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

sys.meta_path.append(Finder())  # here, since a program may assign to `sys.modules` and never call `install`


def __getattr__(name: str) -> ModuleType:
    """For `from onnxruntime import quantization`, which Python would look for under this package's name."""
    is_tool = name in ("backend", "datasets", "quantization", "tools", "transformers")
    if is_tool and real_package.is_replaced() and real_package.folder():
        return importlib.import_module(f"{real_package.NAME}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
