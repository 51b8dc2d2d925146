"""`OrtValue` and `IOBinding`, in the memory of the CPU or of a GPU."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import helper

from tensmith.ort.descriptions import tensor_type_text
from tensmith.ort.errors import InvalidCall, MissingInput, WrongSource, raised
from tensmith.ort.gpu_memory import gpu_of, named_gpu, placed, shared_tensor, tensor_at
from tensmith.runtime.cuda.dlpack import is_on_gpu
from tensmith.runtime.cuda.tensors import GpuTensor
from tensmith.runtime.cuda.uploading import overwrite

_DLPACK_CPU = 1, 0


def _dtype(element_type: Any) -> np.dtype[Any]:
    is_code = isinstance(element_type, int)
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type) if is_code else element_type)


def _array_at(gpu: int | None, address: int, element_type: Any, shape: Sequence[int]) -> Any:
    dtype = _dtype(element_type)
    if gpu is not None:
        return tensor_at(gpu, address, dtype, shape)
    length = math.prod(shape) * dtype.itemsize
    if length and not address:
        raise raised(InvalidCall, "buffer_ptr is null")
    return np.frombuffer(memoryview((ctypes.c_char * length).from_address(address)), dtype).reshape(shape)


class _Capsule:
    """A bare DLPack capsule, as the producer that NumPy asks for."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: object) -> object:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class _Writable:
    """The base of a writable array. NumPy takes as read-only whatever comes by DLPack's first version."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


@dataclass(frozen=True)
class OrtDevice:
    """The CPU, or the GPU of this number."""

    _gpu: int | None = None

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> "OrtDevice":
        return OrtDevice(named_gpu(ort_device_name, device_id))

    def device_id(self) -> int:
        return self._gpu or 0

    def device_type(self) -> int:
        return int(self._gpu is not None)


class OrtValue:
    """An array, whose memory it shares; a tensor on a GPU; or a model's sequence or empty optional."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        return cls(placed(np.asarray(numpy_obj, order="C"), named_gpu(device_type, device_id)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> Self:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type, device_id)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: NDArray[Any], /, onnx_element_type: int) -> Self:
        """The same bits as another type, such as one that NumPy lacks."""
        if (dtype := _dtype(onnx_element_type)).itemsize != data.itemsize:
            raise raised(InvalidCall, f"{data.dtype} cannot be read as {dtype}, whose size differs")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """Shares the memory of a tensor, or of a capsule."""
        if not hasattr(data, "__dlpack__") and type(data).__name__ != "PyCapsule":
            raise raised(WrongSource, f"a {type(data).__name__} is neither a DLPack tensor nor a capsule")
        try:
            if is_on_gpu(data):
                return cls(shared_tensor(data if hasattr(data, "__dlpack__") else _Capsule(data)))
            # Asked like this, a producer refuses to give memory that is read-only.
            array = np.from_dlpack(_Capsule(data.__dlpack__() if hasattr(data, "__dlpack__") else data))  # type: ignore[arg-type]
        except (BufferError, RuntimeError, ValueError) as error:
            raise raised(InvalidCall, f"the tensor cannot be shared by DLPack: {error}") from None
        return cls(np.asarray(_Writable(array)) if array.size else np.empty(array.shape, array.dtype))

    def numpy(self) -> Any:
        return placed(self._value, None)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._tensor(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor().__dlpack__(**options)

    to_dlpack = __dlpack__

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._value.__dlpack_device__() if isinstance(self._value, GpuTensor) else _DLPACK_CPU

    @property
    def _ortvalue(self) -> Self:
        """In ONNX Runtime the native value, whose `to_dlpack` programs call."""
        return self

    def _tensor(self) -> NDArray[Any] | GpuTensor:
        if not isinstance(self._value, np.ndarray | GpuTensor):
            raise raised(InvalidCall, "the OrtValue holds no tensor")
        return self._value

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._tensor().shape) * self._tensor().dtype.itemsize

    def is_sparse_tensor(self) -> bool:
        return False

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def element_type(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self._value.dtype)

    def data_type(self) -> str:
        return tensor_type_text(self.element_type())

    def data_ptr(self) -> int:
        value = self._value
        return int(value.on_gpu.address if isinstance(value, GpuTensor) else value.ctypes.data)

    def device_name(self) -> str:
        return "cuda" if isinstance(self._value, GpuTensor) else "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | GpuTensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def update_inplace(self, np_arr: "NDArray[Any] | OrtValue") -> None:
        array = np_arr._tensor() if isinstance(np_arr, OrtValue) else np_arr
        if not isinstance(array, np.ndarray | GpuTensor):
            raise raised(WrongSource, f"an OrtValue cannot be updated from a {type(array).__name__}")
        self._require_room(array)
        if not isinstance(own := self._value, GpuTensor):
            own[...] = placed(array, None)
        elif isinstance(array, GpuTensor) and gpu_of(array) == gpu_of(own):
            overwrite(own.on_gpu, array.on_gpu)
        else:
            overwrite(own.on_gpu, np.asarray(array))

    def _is_writable(self) -> bool:
        own = self._tensor()
        return own.on_gpu.writable if isinstance(own, GpuTensor) else own.flags.writeable

    def _fits(self, value: Any) -> bool:
        if not (isinstance(value, np.ndarray | GpuTensor) and self.is_tensor()):
            return False
        return (value.dtype, value.shape) == (self._value.dtype, self._value.shape) and self._is_writable()

    def _require_room(self, value: Any) -> None:
        if not self._fits(value):
            own, is_array = self._tensor(), isinstance(value, np.ndarray | GpuTensor)
            given = f"{value.dtype}{list(value.shape)}" if is_array else f"a {type(value).__name__}"
            buffer = "buffer" if self._is_writable() else "read-only buffer"
            raise raised(InvalidCall, f"{given} does not fit a {buffer} of {own.dtype}{self.shape()}")


class IOBinding:
    """Inputs are read where they are, and outputs are written where they are bound.

    An output with no buffer keeps that of its first run, until it is bound again or its shape changes.
    """

    def __init__(self, session: object = None) -> None:
        self._inputs: dict[str, object] = {}
        self._buffers: dict[str, OrtValue | None] = {}
        self._given: set[str] = set()  # the outputs whose buffers are the caller's
        self._gpus: dict[str, int | None] = {}  # where the others are to be
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = _array_at(named_gpu(device_type, device_id), buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        gpu = named_gpu(device_type, device_id)
        if buffer_ptr is None:
            self._buffers[name], self._gpus[name] = None, gpu
            self._given.discard(name)
        elif element_type is None or shape is None:
            raise raised(MissingInput, "an output with a buffer_ptr needs its element_type and shape")
        else:
            self.bind_ortvalue_output(name, OrtValue(_array_at(gpu, buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = ortvalue
        self._given.add(name)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [each.numpy().copy() if each.has_value() else None for each in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._given.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """A run waits for the work on its inputs, and has ended when it returns."""

    synchronize_outputs = synchronize_inputs

    def _out(self) -> dict[str, Any] | None:
        return {
            name: x._value for name, x in self._buffers.items() if x and isinstance(x._value, np.ndarray)
        } or None

    def _deliver(self, results: Sequence[Any]) -> None:
        """Copy the results that could not be written in place, as when a buffer is also an input."""
        rest = [
            (name, buffer, result)
            for (name, buffer), result in zip(self._buffers.items(), results)
            if buffer is None or buffer._value is not result
        ]
        for name, buffer, result in rest:
            if buffer and name in self._given:
                buffer._require_room(result)
        for name, buffer, result in rest:
            if buffer and buffer._fits(result):
                buffer.update_inplace(result)
            else:
                self._buffers[name] = OrtValue(placed(result, self._gpus[name]))
        self._results = [buffer for buffer in self._buffers.values() if buffer]
