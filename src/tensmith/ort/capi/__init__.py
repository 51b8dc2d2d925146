"""The inner modules of ONNX Runtime that programs import from.

They only pass names on, so it does no harm that Python loads them again as `onnxruntime.capi`.
"""

from tensmith.ort.capi import _pybind_state, onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
