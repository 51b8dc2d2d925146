"""A model on a device, and its functions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.api.timing import Timing, timing_of
from tensmith.base.errors import InputError, UnsupportedError
from tensmith.base.numbers import checked_count, checked_duration
from tensmith.profiling import MetricCollector, PapiCollector, PerfCollector, Report
from tensmith.profiling.collector import checked_events
from tensmith.remote import values
from tensmith.remote.connection import Connection
from tensmith.remote.handles import WIRE_DTYPES, Handle, RemoteTensor, sendable
from tensmith.remote.records import infos_from
from tensmith.remote.served import BenchmarkPlan, ProfilePlan
from tensmith.remote.wire import Fields, encode, text_of


class RemoteModel(Handle):
    """A model on the device. It is used as a `Model` is."""

    _noun = "model"

    def __init__(self, owner: object, connection: Connection, loaded: Fields) -> None:
        super().__init__(owner, connection, loaded["handle"])
        self.inputs, self.outputs = infos_from(loaded["inputs"]), infos_from(loaded["outputs"])
        self.threads: int = loaded["threads"]
        self.functions: list[str] = list(loaded["functions"])
        self._plain_run: tuple[list[str] | None, str] = None, ""  # the last plain run's names and header

    def run(
        self, feeds: Mapping[str, object], outputs: Iterable[str] | None = None, *, keep: bool = False
    ) -> list[Any]:
        """Arrays, as from `Model.run`. With `keep`, they stay on the device as `RemoteTensor`s."""
        names, text = self._plain_run
        if type(feeds) is dict and outputs is None and not keep and self._open and list(feeds) == names:
            arrays = [
                each for each in feeds.values() if type(each) is np.ndarray and each.dtype in WIRE_DTYPES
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

    def benchmark(
        self,
        feeds: Mapping[str, object],
        *,
        seconds: float = 1.0,
        repeats: int | None = None,
        warmup: int | None = None,
        min_repeat_ms: float = 0.0,
        flush_cache: bool = False,
    ) -> Timing:
        """As `Model.benchmark`, but timed on the device, so the network is no part of the figures."""
        plan = BenchmarkPlan(
            checked_duration(seconds, "seconds"),
            _optional_count(repeats, "repeats", least=1),
            _optional_count(warmup, "warmup", least=0),
            checked_duration(min_repeat_ms, "min_repeat_ms"),
            bool(flush_cache),
        )
        fields, arrays = self._request(feeds)
        reply, [times] = self._connection.ask("benchmark", arrays, plan=asdict(plan), **fields)
        return timing_of(reply["runs"], times.tolist())

    def profile(
        self,
        feeds: Mapping[str, object],
        collectors: Iterable[MetricCollector] = (),
        *,
        runs: int | None = None,
        warmup: int | None = None,
        perf: Sequence[str] = (),
        papi: Sequence[str] = (),
    ) -> Report:
        """As `Model.profile`. `perf` and `papi` name events that only the device needs to support."""
        described = _described_collectors(collectors)
        for kind, events, example in (("perf", perf, "task-clock"), ("papi", papi, "PAPI_TOT_CYC")):
            if events:
                described.append((kind, checked_events(events, example)))
        plan = ProfilePlan(
            described, _optional_count(runs, "runs", least=1), _optional_count(warmup, "warmup", least=0)
        )
        fields, arrays = self._request(feeds)
        _, [text] = self._connection.ask("profile", arrays, plan=asdict(plan), **fields)
        return Report.from_json(text.tobytes())

    def get_function(self, name: str) -> "RemoteFunction":
        """One of `functions`. An ONNX model has just "main"."""
        self.number_in(self._connection)
        self._connection.require_open()
        if name not in self.functions:
            raise InputError(f"the model has no function {name!r}; its functions are {self.functions}")
        return RemoteFunction(self, name)

    def _call(self, function: "RemoteFunction", arguments: Sequence[object], keep: bool) -> Any:
        arrays: list[NDArray[Any]] = []
        packed = [values.pack(each, arrays, self._argument) for each in (function, *arguments)]
        model = self.number_in(self._connection)
        reply, results = self._connection.ask("call", arrays, model=model, values=packed, keep=keep)
        return values.unpack(reply["value"], results, self._result)

    def _argument(self, value: object) -> tuple[str, object]:
        if isinstance(value, RemoteTensor):
            return "tensor", value.number_in(self._connection)
        if not isinstance(value, RemoteFunction):
            return "array", sendable("argument", value)
        if value._model is not self:
            raise InputError("a function can only be passed to others of the same model")
        target = value._target
        return "function", target if isinstance(target, str) else target.number_in(self._connection)

    def _result(self, kind: str, detail: Any) -> object:
        if kind == "tensor":
            return RemoteTensor(self._owner, self._connection, detail)
        return RemoteFunction(self, Handle(self._owner, self._connection, detail))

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


class RemoteFunction:
    """One of a model's named functions, or a closure that one returned, whose captures stay on the device."""

    def __init__(self, model: RemoteModel, target: str | Handle) -> None:
        self._model, self._target = model, target

    def __call__(self, *arguments: object, keep: bool = False) -> Any:
        """Takes and gives arrays, tuples and functions. With `keep`, arrays come as `RemoteTensor`s."""
        return self._model._call(self, arguments, bool(keep))


def _optional_count(value: object, name: str, least: int) -> int | None:
    return None if value is None else checked_count(value, name, least)


def _described_collectors(collectors: object) -> list[tuple[str, Sequence[str]]]:
    if not isinstance(collectors, Iterable):
        raise InputError(f"collectors must be a list, such as [PerfCollector()], not {collectors!r}")
    kinds = {PerfCollector: "perf", PapiCollector: "papi"}
    described = []
    for collector in collectors:
        if type(collector) not in kinds:
            raise UnsupportedError(
                f"a collector of type {type(collector).__name__} cannot be sent to a device, "
                f"which has only PerfCollector and PapiCollector"
            )
        described.append((kinds[type(collector)], collector.events))
    return described


def _output_names(outputs: object) -> list[str]:
    if isinstance(outputs, Iterable) and not isinstance(outputs, str):
        names = list(outputs)
        if all(isinstance(name, str) for name in names):
            return names
    raise InputError(f"outputs must be a list of names, not {outputs!r}")
