"""What a session keeps on its device: tensors and models."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensmith.api.timing import Timing
from tensmith.base.dtypes import TENSOR_DTYPES, float64
from tensmith.base.errors import ClosedError, InputError, TensmithError, UnsupportedError
from tensmith.remote.arguments import checked_seconds
from tensmith.remote.connection import Connection
from tensmith.remote.records import infos_from
from tensmith.remote.wire import Fields, encode, text_of
from tensmith.runtime.conversion import as_array, convert
from tensmith.runtime.signature import shape_text

_WIRE_DTYPES = {dtype.numpy for dtype in TENSOR_DTYPES.values() if dtype.name != "bfloat16"}


def sendable(name: str, value: object) -> NDArray[Any]:
    """`value` as an array of a tensor type. The device converts it further, by the rules of `Model.run`."""
    if type(value) is np.ndarray and value.dtype in _WIRE_DTYPES:
        return value
    array = as_array(name, value)
    return convert(name, array, TENSOR_DTYPES.get(array.dtype.name, float64))


class Handle:
    """`owner` is the session, which must stay open for as long as a handle is in use."""

    _noun = "handle"

    def __init__(self, owner: object, connection: Connection, number: int) -> None:
        self._owner, self._connection, self._number = owner, connection, number
        self._open = True
        self._finaliser = weakref.finalize(self, connection.dropped.append, number)

    def close(self) -> None:
        """Free it on the device. That is harmless a second time, and after the session."""
        self._open = False
        if self._finaliser.detach() and not self._connection.closed:
            with suppress(TensmithError):
                self._connection.ask("free", handles=[self._number])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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


class RemoteModel(Handle):
    """A model on the device. It is used as a `Model` is."""

    _noun = "model"

    def __init__(self, owner: object, connection: Connection, loaded: Fields) -> None:
        super().__init__(owner, connection, loaded["handle"])
        self.inputs, self.outputs = infos_from(loaded["inputs"]), infos_from(loaded["outputs"])
        self.threads: int = loaded["threads"]
        self._plain_run: tuple[list[str] | None, str] = None, ""  # the last plain run's names and header

    def run(
        self, feeds: Mapping[str, object], outputs: Iterable[str] | None = None, *, keep: bool = False
    ) -> list[Any]:
        """Arrays, as from `Model.run`. With `keep`, they stay on the device as `RemoteTensor`s."""
        names, text = self._plain_run
        if type(feeds) is dict and outputs is None and not keep and self._open and list(feeds) == names:
            arrays = [
                each for each in feeds.values() if type(each) is np.ndarray and each.dtype in _WIRE_DTYPES
            ]
            if len(arrays) == len(feeds):
                return self._connection.exchange(encode(text, arrays))[1]
        fields, arrays = self._request(feeds)
        if outputs is not None:
            fields["outputs"] = _output_names(outputs)
        text = text_of(op="run", keep=bool(keep), **fields)
        if outputs is None and not keep and "kept" not in fields:
            self._plain_run = fields["names"], text
        reply, results = self._connection.exchange(encode(text, arrays))
        if keep:
            return [RemoteTensor(self._owner, self._connection, record) for record in reply["tensors"]]
        return results

    def benchmark(self, feeds: Mapping[str, object], *, seconds: float = 1.0) -> Timing:
        """Time runs on the device, so the network is no part of the figures."""
        fields, arrays = self._request(feeds)
        seconds = checked_seconds("seconds", seconds, zero=True)
        reply, [times] = self._connection.ask("benchmark", arrays, seconds=seconds, **fields)
        runs, best, median, p90 = reply["figures"]
        return Timing(runs, best, median, p90, tuple(times.tolist()))

    def _request(self, feeds: Mapping[str, object]) -> tuple[Fields, list[NDArray[Any]]]:
        fields: Fields = {"model": self.number_in(self._connection), "names": []}
        if not isinstance(feeds, Mapping) or not all(isinstance(name, str) for name in feeds):
            names = ", ".join(repr(info.name) for info in self.inputs)
            raise InputError(f"feeds must map input names to arrays; the inputs are {names or 'none'}")
        arrays = []
        for name, value in feeds.items():
            if isinstance(value, RemoteTensor):
                fields.setdefault("kept", {})[name] = value.number_in(self._connection)
            else:
                fields["names"].append(name)
                arrays.append(sendable(name, value))
        return fields, arrays


def _output_names(outputs: object) -> list[str]:
    if isinstance(outputs, Iterable) and not isinstance(outputs, str):
        names = list(outputs)
        if all(isinstance(name, str) for name in names):
            return names
    raise InputError(f"outputs must be a list of names, not {outputs!r}")
