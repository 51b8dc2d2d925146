"""In ONNX Runtime, another name for the native module."""

from tensmith.ort.capi.onnxruntime_pybind11_state import *
from tensmith.ort.capi.onnxruntime_pybind11_state import __getattr__
