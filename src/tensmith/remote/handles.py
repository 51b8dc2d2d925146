"""Handles to what a session keeps on its device, and the tensors among them."""

import weakref
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensmith.base.dtypes import TENSOR_DTYPES, float64
from tensmith.base.errors import ClosedError, InputError, TensmithError, UnsupportedError
from tensmith.base.resources import Closeable
from tensmith.remote.connection import Connection
from tensmith.runtime.conversion import as_array, convert
from tensmith.runtime.signature import shape_text

WIRE_DTYPES = {dtype.numpy for dtype in TENSOR_DTYPES.values() if dtype.name != "bfloat16"}


def sendable(name: str, value: object) -> NDArray[Any]:
    """`value` as an array of a tensor type. The device converts it further, by the rules of `Model.run`."""
    if type(value) is np.ndarray and value.dtype in WIRE_DTYPES:
        return value
    array = as_array(name, value)
    return convert(name, array, TENSOR_DTYPES.get(array.dtype.name, float64))


class Handle(Closeable):
    """`owner` is the session, which must stay open for as long as a handle is in use."""

    _noun = "handle"

    def __init__(self, owner: object, connection: Connection, number: int) -> None:
        self._owner, self._connection, self._number = owner, connection, number
        self._open = True
        self._finaliser = weakref.finalize(self, connection.dropped.append, number)

    @property
    def closed(self) -> bool:
        return not self._open or self._connection.closed

    def close(self) -> None:
        """Free it on the device. That is harmless a second time, and after the session."""
        self._open = False
        if self._finaliser.detach() and not self._connection.closed:
            with suppress(TensmithError):
                self._connection.ask("free", handles=[self._number])

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(f"a remote {self._noun} cannot be pickled or copied")

    def number_in(self, connection: Connection) -> int:
        if not self._open:
            raise ClosedError(f"the {self._noun} is closed")
        if connection is not self._connection:
            if self._connection.closed:
                raise ClosedError(f"the {self._noun}'s session is closed")
            raise InputError(f"the {self._noun} belongs to another session")
        return self._number


class RemoteTensor(Handle):
    """An array on the device, which `run` takes in place of a local one."""

    _noun = "tensor"

    def __init__(self, owner: object, connection: Connection, record: list[Any]) -> None:
        number, dtype, shape = record
        super().__init__(owner, connection, number)
        self.dtype: np.dtype[Any] = TENSOR_DTYPES[dtype].numpy
        self.shape: tuple[int, ...] = tuple(shape)

    def numpy(self) -> NDArray[Any]:
        """Fetch a copy."""
        return self._connection.ask("fetch", tensor=self.number_in(self._connection))[1][0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a remote tensor cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<tensmith.remote.RemoteTensor {self.dtype}{shape_text(self.shape)}>"
