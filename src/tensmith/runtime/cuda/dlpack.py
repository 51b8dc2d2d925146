"""Reads and writes DLPack's capsules for memory on a GPU."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.base.dtypes import TENSOR_DTYPES, bfloat16

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
DEFAULT_STREAM = 1  # the legacy one, which the protocol never calls 0
_VERSION = 1, 0
_PLAIN, _VERSIONED = b"dltensor", b"dltensor_versioned"
_FLAGS_OFFSET, _VERSIONED_OFFSET, _READ_ONLY = 24, 32, 1  # in a `DLManagedTensorVersioned`
_BFLOAT, _BOOL = 4, 6
_KINDS = {0: "int", 1: "uint", 2: "float", _BFLOAT: "bfloat"}

_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


@dataclass(frozen=True)
class View:
    ordinal: int
    address: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None if it is row-major
    owner: object  # keeps the memory alive
    writable: bool = True

    @property
    def __array_interface__(self) -> dict[str, object]:
        """Only so that NumPy can describe the memory. Reading it on the host would crash."""
        kind = "<u2" if self.dtype.name == bfloat16.name else self.dtype.str
        return {"version": 3, "typestr": kind, "shape": self.shape, "data": (self.address or 1, False)}


def is_on_gpu(value: Any) -> bool:
    """For a producer, or for a bare capsule."""
    try:
        if type(value).__name__ == "PyCapsule":
            return _contents(value)[0].device_type in (CUDA, CUDA_MANAGED)
        return value.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)
    except (AttributeError, BufferError, ValueError):
        return False


def borrow(producer: Any, stream: int) -> View:
    """The producer makes `stream` wait for its work. The capsule's destructor gives the memory back."""
    try:
        capsule = producer.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # from before there were versions
        capsule = producer.__dlpack__(stream=stream)
    tensor, flags = _contents(capsule)
    name = (
        "bool" if tensor.code == _BOOL else f"{_KINDS.get(tensor.code, f'code {tensor.code}/')}{tensor.bits}"
    )
    if name not in TENSOR_DTYPES or tensor.lanes != 1:
        raise BufferError(f"its DLPack type ({name}, {tensor.lanes} to an element) is not supported")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.ndim and tensor.strides else None
    if strides is not None and _is_row_major(shape, strides):
        strides = None
    address, dtype = tensor.data + tensor.byte_offset, TENSOR_DTYPES[name].numpy
    return View(tensor.device_id, address, dtype, shape, strides, capsule, not flags & _READ_ONLY)


def to_capsule(view: View, max_version: tuple[int, int] | None) -> Any:
    """NumPy makes it, since its deleter is native code that is safe on any thread and at exit."""
    options: dict[str, Any] = {} if max_version is None else {"max_version": max_version}
    try:
        capsule = np.asarray(view).__dlpack__(**options)
    except TypeError:  # NumPy 2.0 has no versions
        capsule = np.asarray(view).__dlpack__()
    tensor, _ = _contents(capsule)
    tensor.data, tensor.device_type, tensor.device_id = view.address, CUDA, view.ordinal
    if view.dtype.name == bfloat16.name:
        tensor.code = _BFLOAT
    return capsule


def _contents(capsule: object) -> tuple[_DLTensor, int]:
    """The tensor, and the flags."""
    if _is_named(capsule, _VERSIONED):
        start = _pointer_in(capsule, _VERSIONED)
        if (major := ctypes.c_uint32.from_address(start).value) != _VERSION[0]:
            raise BufferError(f"it has DLPack's version {major}")
        flags = ctypes.c_uint64.from_address(start + _FLAGS_OFFSET).value
        return _DLTensor.from_address(start + _VERSIONED_OFFSET), flags
    if not _is_named(capsule, _PLAIN):
        raise BufferError("`__dlpack__` gave no capsule")
    return _DLTensor.from_address(_pointer_in(capsule, _PLAIN)), 0


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    step = 1
    for size, stride in zip(shape[::-1], strides[::-1]):
        if size != 1 and stride != step:
            return 0 in shape
        step *= size
    return True
