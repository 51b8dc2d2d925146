"""`OrtValue` and `IOBinding`, on the CPU's memory."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.ort.descriptions import tensor_type_text


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise UnsupportedError(f"the device {device_type!r} is not supported; choose 'cpu'")


def _dtype(element_type: Any) -> np.dtype[Any]:
    is_code = isinstance(element_type, int)
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type) if is_code else element_type)


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> NDArray[Any]:
    dtype = _dtype(element_type)
    length = math.prod(shape) * dtype.itemsize
    if length and not address:
        raise InputError("buffer_ptr is null")
    return np.frombuffer(memoryview((ctypes.c_char * length).from_address(address)), dtype).reshape(shape)


class OrtValue:
    """An array, whose memory it shares, or a sequence or an empty optional that a model gave."""

    def __init__(self, value: Any) -> None:
        self._value = value

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Any, device_type: str = "cpu", device_id: int = 0) -> Self:
        _require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> Any:
        return self._value

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def element_type(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self._value.dtype)

    def data_type(self) -> str:
        return tensor_type_text(self.element_type())

    def data_ptr(self) -> int:
        return int(self._value.ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def update_inplace(self, np_arr: NDArray[Any]) -> None:
        if (np_arr.dtype, np_arr.shape) != (self._value.dtype, self._value.shape):
            held = f"{self._value.dtype}{self.shape()}"
            raise InputError(f"{np_arr.dtype}{list(np_arr.shape)} does not fit a buffer of {held}")
        self._value[...] = np_arr


class IOBinding:
    """Inputs are read where they are. An output with a buffer of its own is copied there."""

    def __init__(self, session: object = None) -> None:
        self._inputs: dict[str, object] = {}
        self._buffers: dict[str, OrtValue | None] = {}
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
        _require_cpu(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._buffers[name] = None
        elif element_type is None or shape is None:
            raise InputError("an output with a buffer_ptr needs its element_type and shape")
        else:
            self._buffers[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [each.numpy().copy() if each.has_value() else None for each in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs

    def _deliver(self, results: Sequence[Any]) -> None:
        for buffer, result in zip(self._buffers.values(), results):
            if buffer is not None:
                buffer.update_inplace(result)
        self._results = [buffer or OrtValue(each) for buffer, each in zip(self._buffers.values(), results)]
