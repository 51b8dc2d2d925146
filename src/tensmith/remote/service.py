"""Answers a client's requests, in the session's process."""

import itertools
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import ClosedError, TensmithError
from tensmith.base.resources import close_all
from tensmith.remote import values
from tensmith.remote.errors import DeviceLost, ProtocolError, error_fields
from tensmith.remote.folder import Folder, Upload
from tensmith.remote.records import info_records
from tensmith.remote.served import BenchmarkPlan, Feeds, KeptTensor, ProfilePlan, ServedDevice, ServedModel
from tensmith.remote.wire import Channel, Fields, Frame, encode, field, text_of

Arrays = list[NDArray[Any]]

_DONE = text_of(op="done")


def _done(**fields: object) -> Frame:
    return encode(text_of(op="done", **fields))


class Service:
    def __init__(self, device: ServedDevice, folder: Folder) -> None:
        self._device, self._folder = device, folder
        self._objects: dict[int, Any] = {}  # what the client has handles to
        self._numbers = itertools.count(1)
        self._upload: Upload | None = None
        self._operations: dict[str, Callable[[Fields, Arrays], Frame]] = {
            "run": self._run,
            "benchmark": self._benchmark,
            "profile": self._profile,
            "call": self._call,
            "load": self._load,
            "store": self._store,
            "fetch": self._fetch,
            "free": self._free,
            "probe": self._probe,
            "reuse": self._reuse,
            "upload": self._begin_upload,
            "chunk": self._chunk,
            "finish": self._finish_upload,
            "download": self._download,
        }

    def serve(self, channel: Channel) -> NoReturn:
        """Until the connection or the device is lost."""
        while True:
            fields, arrays = channel.receive()
            try:
                reply = self._operations.get(fields["op"], _unknown)(fields, arrays)
            except (ProtocolError, DeviceLost):
                raise
            except Exception as error:
                if not isinstance(error, TensmithError):
                    traceback.print_exc()
                reply = encode(text_of(**error_fields(error)))
            channel.send_frame(reply)

    def close(self) -> None:
        self._discard_upload()
        self._close_objects(list(reversed(self._objects)))

    def _run(self, fields: Fields, arrays: Arrays) -> Frame:
        keep = fields.get("keep", False)
        results = self._program(fields).run(self._feeds(fields, arrays), fields.get("outputs"), keep)
        return _done(tensors=list(map(self._tensor_record, results))) if keep else encode(_DONE, results)

    def _benchmark(self, fields: Fields, arrays: Arrays) -> Frame:
        plan = BenchmarkPlan(**field(fields, "plan", dict))
        timing = self._program(fields).benchmark(self._feeds(fields, arrays), plan)
        return encode(text_of(op="done", runs=timing.runs), [np.array(timing.times_ms, np.float64)])

    def _profile(self, fields: Fields, arrays: Arrays) -> Frame:
        plan = ProfilePlan(**field(fields, "plan", dict))
        report = self._program(fields).profile(self._feeds(fields, arrays), plan)
        return encode(_DONE, [np.frombuffer(report.json().encode(), np.uint8)])

    def _call(self, fields: Fields, arrays: Arrays) -> Frame:
        def leaf(kind: str, detail: Any) -> object:
            return self._tensor(detail) if kind == "tensor" else self._function(detail)

        program, results = self._program(fields), Arrays()
        function, *arguments = (values.unpack(each, arrays, leaf) for each in field(fields, "values", list))
        result = program.call(function, arguments, field(fields, "keep", bool))
        return encode(text_of(op="done", value=values.pack(result, results, self._result_leaf)), results)

    def _result_leaf(self, value: object) -> tuple[str, object]:
        if isinstance(value, np.ndarray):
            return "array", value
        if isinstance(value, KeptTensor):
            return "tensor", self._tensor_record(value)
        return "function", self._keep(value)

    def _function(self, name_or_handle: Any) -> object:
        if isinstance(name_or_handle, str):
            return name_or_handle
        if name_or_handle not in self._objects:
            raise ClosedError("the function is closed")
        return self._objects[name_or_handle]

    def _load(self, fields: Fields, arrays: Arrays) -> Frame:
        path = self._folder.existing(field(fields, "name", str))
        try:
            program = self._device.load(path, fields.get("threads"))
        except TensmithError as error:
            # The user knows the artifact by another name.
            error.args = (str(error).replace(f"'{path}'", field(fields, "label", str)),)
            raise
        finally:
            if fields.get("remove"):
                path.unlink()
        return _done(
            handle=self._keep(program),
            inputs=info_records(program.inputs),
            outputs=info_records(program.outputs),
            functions=list(program.functions),
            threads=program.threads,
        )

    def _store(self, fields: Fields, arrays: Arrays) -> Frame:
        tensor = self._device.store(_only(arrays), field(fields, "scratchpad", bool))
        return _done(tensor=self._tensor_record(tensor))

    def _fetch(self, fields: Fields, arrays: Arrays) -> Frame:
        return encode(_DONE, [self._tensor(fields.get("tensor")).read()])

    def _free(self, fields: Fields, arrays: Arrays) -> Frame:
        self._close_objects(field(fields, "handles", list))
        return _done()

    def _probe(self, fields: Fields, arrays: Arrays) -> Frame:
        return _done(found=self._folder.cache.might_have(field(fields, "fingerprint", str)))

    def _reuse(self, fields: Fields, arrays: Arrays) -> Frame:
        name, fingerprint, digest = (field(fields, each, str) for each in ("name", "fingerprint", "digest"))
        return _done(found=self._folder.take_from_cache(name, fingerprint, digest))

    def _begin_upload(self, fields: Fields, arrays: Arrays) -> Frame:
        self._discard_upload()
        self._upload = Upload(self._folder, field(fields, "name", str), field(fields, "size", int))
        return _done()

    def _chunk(self, fields: Fields, arrays: Arrays) -> Frame:
        if self._upload is None or _only(arrays).dtype != np.uint8:
            raise ProtocolError("a chunk must be bytes of an upload")
        self._upload.write(arrays[0])
        return []

    def _finish_upload(self, fields: Fields, arrays: Arrays) -> Frame:
        try:
            if self._upload and field(fields, "complete", bool):
                self._upload.finish()
        finally:
            self._discard_upload()
        return _done()

    def _download(self, fields: Fields, arrays: Arrays) -> Frame:
        size, piece = self._folder.read(field(fields, "name", str), field(fields, "offset", int))
        return encode(text_of(op="done", size=size), [piece])

    def _discard_upload(self) -> None:
        upload, self._upload = self._upload, None
        if upload:
            upload.discard()

    def _feeds(self, fields: Fields, arrays: Arrays) -> Feeds:
        feeds: dict[str, Any] = dict(zip(field(fields, "names", list), arrays))
        if "kept" in fields:
            feeds |= {name: self._tensor(handle) for name, handle in field(fields, "kept", dict).items()}
        return feeds

    def _keep(self, thing: object) -> int:
        self._objects[handle := next(self._numbers)] = thing
        return handle

    def _tensor_record(self, tensor: KeptTensor) -> tuple[int, str, tuple[int, ...]]:
        return self._keep(tensor), tensor.dtype.name, tensor.shape

    def _program(self, fields: Fields) -> ServedModel:
        if not isinstance(program := self._objects.get(fields.get("model", 0)), ServedModel):
            raise ClosedError("the model is closed")
        return program

    def _tensor(self, handle: Any) -> KeptTensor:
        if not isinstance(tensor := self._objects.get(handle), KeptTensor):
            raise ClosedError("the tensor is closed")
        return tensor

    def _close_objects(self, handles: list[int]) -> None:
        things = [self._objects.pop(handle, None) for handle in handles]
        close_all(thing.close for thing in things if isinstance(thing, ServedModel | KeptTensor))


def _unknown(fields: Fields, arrays: Arrays) -> Frame:
    raise ProtocolError(f"a malformed message: there is no operation {fields['op']!r:.40}")


def _only(arrays: Arrays) -> NDArray[Any]:
    if len(arrays) != 1:
        raise ProtocolError("a malformed message: it must carry one array")
    return arrays[0]
