"""ONNX's backend interface. The module itself is a backend, as `onnx.backend.test` expects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tensmith.api.any_rank import AnyRankModel
from tensmith.api.sources import SourceLike
from tensmith.base.errors import InputError, UnsupportedError
from tensmith.base.resources import Closeable

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_COMPILE_OPTIONS = ("target", "precision", "threads", "tuning")


class BackendRep(base.BackendRep, Closeable):
    """A prepared model."""

    def __init__(self, model: AnyRankModel) -> None:
        self._model = model
        self._names = [value.name for value in (*model.inputs, *model.defaults)]
        self._results = base.namedtupledict("Outputs", [value.name for value in model.outline.graph.output])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping, a list in graph order, or one array. Index the result by place or name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(self._names):
                raise InputError(f"{len(values)} inputs were given, but the model takes {self._names}")
            inputs = dict(zip(self._names, values))
        return self._results(*self._model.run(inputs))

    def close(self) -> None:
        self._model.close()


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Only the device is judged: `prepare` says what else it cannot compile."""
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: SourceLike, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Keywords that `tensmith.compile` lacks are ignored, since ONNX's runner passes its own."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"the device {device!r} is not supported; choose 'CPU'")
        options = {name: kwargs[name] for name in _COMPILE_OPTIONS if name in kwargs}
        return BackendRep(AnyRankModel(model, **options))

    @classmethod
    def run_model(cls, model: SourceLike, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        with cls.prepare(model, device, **kwargs) as prepared:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[Any, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the newest opset or in `opset_version`."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"{len(inputs)} inputs were given, but the node takes {names}")
            inputs = dict(zip(names, inputs))
        declared = [helper.make_value_info(name, _type_of(value)) for name, value in inputs.items()]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = {node.domain: 1, "": kwargs.get("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
        )
        return cls.run_model(model, inputs, device, **kwargs)


def _type_of(value: Any) -> onnx.TypeProto:
    is_sequence = isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray)
    array = np.asarray(value[0] if is_sequence else value)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    if is_sequence:
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, [None] * array.ndim))
    return helper.make_tensor_type_proto(code, array.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
