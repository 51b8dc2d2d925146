"""Finds how a model's inputs must be declared for it to take feeds that ONNX Runtime would take."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from tensmith.api.options import Variant
from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.base.errors import InputError
from tensmith.frontend.onnx import ModelFile
from tensmith.frontend.onnx.importer import FIRST_IR_WITH_DEFAULTS, folded_defaults
from tensmith.frontend.onnx.inputs import ANONYMOUS_SIZES
from tensmith.frontend.pins import Declared
from tensmith.runtime.conversion import Converter
from tensmith.runtime.signature import shape_text


class InputVariants:
    """`sizes` are pinned. A declaration that is not a tensor's is left as it is."""

    def __init__(self, model: ModelFile, sizes: Mapping[str, int]) -> None:
        self._model, graph = model, model.outline.graph
        self._stored = {each.name: tuple(each.dims) for each in graph.initializer}
        self._stored |= {each.values.name: tuple(each.dims) for each in graph.sparse_initializer}
        self.inputs = [value for value in graph.input if value.name not in self._stored]
        self.defaults = [value for value in graph.input if value.name in self._stored]
        fed = graph.input if model.outline.ir_version >= FIRST_IR_WITH_DEFAULTS else self.inputs
        tensors = {value.name: value.type.tensor_type for value in fed if value.type.HasField("tensor_type")}
        self._types = {name: tensor.elem_type for name, tensor in tensors.items()}
        self._shapes: dict[str, Declared] = {
            name: tuple(
                size.dim_value
                if size.HasField("dim_value") and size.dim_value >= 0
                else sizes.get(size.dim_param, "" if size.dim_param in ANONYMOUS_SIZES else size.dim_param)
                for size in tensor.shape.dim
            )
            for name, tensor in tensors.items()
        }
        self.unranked = [
            name for name, each in tensors.items() if not each.HasField("shape") and name not in self._stored
        ]

    @cached_property
    def _folded(self) -> set[str]:
        return folded_defaults(self._model)

    def variant_for(self, feeds: Mapping[str, Any]) -> Variant:
        """It is the model as declared wherever that can take `feeds`, and wherever nothing could."""
        if missing := [name for name in self.unranked if name not in feeds]:
            raise InputError(f"missing input {', '.join(map(repr, missing))}")
        fed = {name: self._shape_of(name, feeds[name]) for name in self._shapes if name in feeds}
        shapes: dict[str, Declared] = {name: fed[name] for name in self.unranked}
        if fault := self._fault(fed):
            if any(name in self._stored and name in self._folded for name in fed):
                raise InputError(fault)  # a run would only say that it does not know that name
            return Variant(tuple(shapes.items()))
        lengths: dict[int | str, set[int]] = defaultdict(set)
        for name in fed.keys() - self._stored.keys():
            for size, length in zip(self._shapes[name], fed[name]):
                lengths[size].add(length)
        for name, shape in fed.items():
            declared, is_default = self._shapes[name], name in self._stored
            if name in shapes or (is_default and shape == self._stored[name] and name not in self._folded):
                continue
            if declared:
                parted = (
                    isinstance(size, str) and (is_default or len(lengths[size]) > 1) for size in declared
                )
                wanted = tuple("" if alone else size for size, alone in zip(declared, parted))
            else:
                wanted = tuple(1 if length == 1 else "" for length in shape)
            if is_default or wanted != declared:
                shapes[name] = wanted
        return Variant(tuple(shapes.items()))

    def _fault(self, fed: Mapping[str, tuple[int, ...]]) -> str | None:
        """Like ONNX Runtime, it checks ranks and fixed sizes, and nothing at all of a scalar."""
        for name, declared in self._shapes.items():
            if name not in fed and name not in self._stored:
                return f"missing input {name!r}"
            if name in fed and declared and not _fits(fed[name], declared):
                return f"input {name!r} has shape {fed[name]}, but needs {shape_text(declared)}"
        return None

    def with_constants(self, variant: Variant, feeds: Mapping[str, Any]) -> Variant:
        """`variant`, compiled for the very values that are fed for the defaults which decide shapes."""
        names = [name for name, _ in variant.shapes if name in self._stored and name in self._folded]
        tensors = (numpy_helper.from_array(self._array(name, feeds[name]), name) for name in names)
        return replace(
            variant,
            shapes=tuple(each for each in variant.shapes if each[0] not in names),
            values=tuple((tensor.name, tensor.SerializeToString()) for tensor in tensors),
        )

    def _shape_of(self, name: str, value: object) -> tuple[int, ...]:
        return tuple((value if isinstance(value, np.ndarray) else self._array(name, value)).shape)

    def _array(self, name: str, value: object) -> Any:
        dtype = TENSOR_DTYPES.get(helper.tensor_dtype_to_np_dtype(self._types[name]).name)
        return Converter(name, dtype).dense(value) if dtype else np.asarray(value)


def _fits(shape: tuple[int, ...], declared: Declared) -> bool:
    return len(shape) == len(declared) and all(isinstance(n, str) or n == m for n, m in zip(declared, shape))
