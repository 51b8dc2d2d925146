"""In ONNX Runtime, the native module."""

from typing import Any

from tensmith.ort import real_package
from tensmith.ort.allocators import *
from tensmith.ort.descriptions import ModelMetadata, NodeArg
from tensmith.ort.errors import *
from tensmith.ort.options import *
from tensmith.ort.session import InferenceSession
from tensmith.ort.values import IOBinding as SessionIOBinding
from tensmith.ort.values import OrtDevice, OrtValue

_is_tensmith = True


def __getattr__(name: str) -> Any:
    """The real package's quantisers take a few native helpers from here."""
    is_helper = name.startswith("quantize_") or name == "get_shape_inference_function"
    if is_helper and real_package.is_replaced() and real_package.load():
        return getattr(real_package.loaded_extension(), name)
    raise AttributeError(f"Tensmith's onnxruntime.capi has no {name!r}")
