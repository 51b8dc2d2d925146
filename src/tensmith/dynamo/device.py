"""This CPU, as a device whose tensors and threads are PyTorch's.

NumPy's arrays would do, but PyTorch cannot resize memory that it has shared with them, and eager mode can.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.dynamo.team import OpenMpTeam, openmp_entries
from tensmith.frontend.aten.tensors import array_of
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.conversion import DeviceTensor
from tensmith.runtime.cpu.device import CpuDevice
from tensmith.runtime.cpu.donation import overlapping
from tensmith.runtime.cpu.pool import POOL
from tensmith.runtime.device import LoadedCode, Vm
from tensmith.runtime.executable import Executable
from tensmith.runtime.memory import address_of

_TORCH_DTYPES = {x.numpy: getattr(torch, name) for name, x in TENSOR_DTYPES.items() if hasattr(torch, name)}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in _TORCH_DTYPES.items()}
_CPU = torch.device("cpu")  # whatever the default device is


class TorchTensor(DeviceTensor):
    """A contiguous tensor."""

    __slots__ = "address", "dtype", "shape", "tensor"

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.address, self.shape = tensor, tensor.data_ptr(), tensor.shape
        self.dtype = _NUMPY_DTYPES[tensor.dtype]

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        return array_of(self.tensor)


class _OnTeam(LoadedCode):
    def __init__(self, code: LoadedCode, stack: ExitStack) -> None:
        self._code, self._team, self.address = code, OpenMpTeam(), code.address
        stack.callback(self._team.close)

    def open_vm(self) -> Vm:
        self._team.serve(vm := self._code.open_vm())
        return vm


class _TorchDevice(CpuDevice):
    def load(self, artifact: Artifact, threads: int | None, stack: ExitStack) -> LoadedCode:
        code = super().load(artifact, threads, stack)
        return _OnTeam(code, stack) if openmp_entries() else code

    @staticmethod
    def share(threads: int | None) -> int:
        available: int = torch.get_num_threads()  # which also tells OpenMP, on a thread that is new to it
        return POOL.share(threads) if threads else min(POOL.share(None), available)

    @staticmethod
    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> TorchTensor:
        return TorchTensor(torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device=_CPU))

    @staticmethod
    def unwritable(donated: Sequence[int], tensors: Sequence[Any], starts: list[int]) -> set[int]:
        return overlapping([x.tensor if type(x) is TorchTensor else x for x in tensors], starts)

    @staticmethod
    def address_of(tensor: Any) -> int:
        return tensor.address if type(tensor) is TorchTensor else address_of(tensor)


_DEVICE = _TorchDevice()
open_for_torch = partial(Executable, device_for=lambda _: _DEVICE)
