"""The tensors that `compare` takes to be right, other than the interpreter's."""

import os
import zipfile
from collections.abc import Mapping

from onnx import ModelProto

from tensmith.base.dtypes import bfloat16
from tensmith.base.errors import InputError, UnsupportedError
from tensmith.base.npz import read_arrays
from tensmith.runtime.conversion import convert
from tensmith.tools.dissection import Array, Dissection

_ERRORS_ONLY = 3


def from_onnxruntime(model: Dissection) -> dict[str, Array]:
    """Every node's outputs, with ONNX Runtime's own optimisations off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read on import
    try:
        import onnxruntime  # type: ignore[import-untyped,import-not-found,unused-ignore]
    except ImportError:
        raise UnsupportedError("ONNX Runtime is not installed: run `pip install onnxruntime`") from None
    proto = ModelProto()
    proto.CopyFrom(model.original.proto)
    made = (name for node in proto.graph.node for name in node.output if name in model.values)
    names = [name for name in made if model.values[name].dtype is not bfloat16]  # it cannot hand those over
    declared = [value.name for value in proto.graph.output]
    for name in names:
        if name not in declared:
            proto.graph.output.add(name=name)
    names += [name for name in declared if name not in model.producers]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _ERRORS_ONLY
    if folder := model.original.folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(names, model.feeds)))
    except Exception as error:  # its errors have no common base
        raise UnsupportedError(f"ONNX Runtime cannot run this model: {error}") from None


def from_saved(model: Dissection, saved: object) -> dict[str, Array]:
    """`saved` maps tensors' names to arrays, or lists the outputs, or is the path of an .npz file."""
    if isinstance(saved, str | os.PathLike):
        saved = _read_npz(os.fsdecode(saved))
    if isinstance(saved, list | tuple):
        if len(saved) != len(model.graph.outputs):
            raise InputError(f"against has {len(saved)} arrays for {len(model.graph.outputs)} outputs")
        saved = dict(zip(model.graph.outputs, saved))
    if not isinstance(saved, Mapping):
        raise InputError(f"against must be a reference's name or saved tensors, not {type(saved).__name__}")
    for name in saved:
        model.require_tensor(name)
    if not any(name in model.producers or name in model.graph.outputs for name in saved):
        raise InputError("the saved tensors include no output of the model or of any node")
    return {name: convert(name, value, model.values[name].dtype) for name, value in saved.items()}


def _read_npz(path: str) -> dict[str, Array]:
    try:
        return read_arrays(path)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        choices = "'interpreter', 'onnxruntime' or an .npz file"
        raise InputError(f"cannot compare against {path!r}, which must be {choices}: {error}") from None
