"""Copies of a model that do not depend on the folder that it came from."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from google.protobuf.message import EncodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto, numpy_helper

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.base.files import atomic_write
from tensmith.frontend.onnx.files import ModelFile, stored_tensors
from tensmith.frontend.onnx.tensors import TensorReader
from tensmith.ir.graph.evaluate import Array


def with_initializers(model: ModelFile, arrays: Mapping[str, Array]) -> ModelProto:
    """A copy in memory, in which `arrays` replace the initializers of their names."""
    result = _copy(model)
    for tensor in (each for each in result.graph.initializer if each.name in arrays):
        given = numpy_helper.from_array(arrays[tensor.name], tensor.name)
        if _type_text(given) != _type_text(tensor):
            raise InputError(
                f"initializer {tensor.name!r} is {_type_text(tensor)}, but was given {_type_text(given)}"
            )
        tensor.CopyFrom(given)
    for tensor, data in _external(model, result):
        tensor.raw_data, tensor.data_location = bytes(data), TensorProto.DEFAULT
        del tensor.external_data[:]
    return result


def write_model(model: ModelFile, path: Path) -> None:
    """External data goes into one file, whose name is the model's and then `.data`."""
    result, location = _copy(model), f"{path.name}.data"
    with atomic_write(path) as file:
        if model.external_files:
            with atomic_write(path.with_name(location)) as data_file:
                for tensor, data in _external(model, result):
                    place = {"location": location, "offset": data_file.tell(), "length": len(data)}
                    del tensor.external_data[:]
                    for key, value in place.items():
                        tensor.external_data.add(key=key, value=str(value))
                    data_file.write(data)
        try:
            file.write(result.SerializeToString())
        except (EncodeError, ValueError):
            raise UnsupportedError(f"cannot write '{path}': the model is over protobuf's 2 GB") from None


def _copy(model: ModelFile) -> ModelProto:
    result = ModelProto()
    result.CopyFrom(model.proto)
    return result


def _external(model: ModelFile, copy: ModelProto) -> Iterator[tuple[TensorProto, memoryview]]:
    reader = TensorReader(model)
    for tensor in stored_tensors(copy):
        if tensor.data_location == TensorProto.EXTERNAL:
            yield tensor, reader.external_bytes(tensor)


def _type_text(tensor: TensorProto) -> str:
    return f"{TensorProto.DataType.Name(tensor.data_type).lower()}{list(tensor.dims)}"
