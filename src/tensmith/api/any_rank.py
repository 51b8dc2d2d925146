"""For the drop-ins, whose callers cannot be asked for the rank of an input that declares none."""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tensmith.api.compiling import compile
from tensmith.api.model import Model
from tensmith.api.sources import Source, SourceLike
from tensmith.base.errors import ClosedError, InputError
from tensmith.base.resources import close_all

MOST_VARIANTS = 8


class AnyRankModel:
    """An ONNX model, compiled at once if it declares every rank, and otherwise for each shape that is fed."""

    def __init__(
        self,
        source: SourceLike,
        sizes: Mapping[str, int] | None = None,
        compiler: Callable[..., Model] = compile,
        **options: Any,
    ) -> None:
        self.outline = Source(source).read().outline
        graph = self.outline.graph
        stored = {each.name for each in (*graph.initializer, *(s.values for s in graph.sparse_initializer))}
        self.inputs = [value for value in graph.input if value.name not in stored]
        self.defaults = [value for value in graph.input if value.name in stored]
        self._unranked = [
            value.name
            for value in self.inputs
            if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape")
        ]
        named = {size.dim_param for value in self.inputs for size in value.type.tensor_type.shape.dim}
        self._sizes = {name: size for name, size in (sizes or {}).items() if name in named}
        self._source, self._options, self._compile = source, options, compiler
        self._variants: dict[tuple[tuple[int, ...], ...], Model] = {}
        self._lock, self._closed = threading.Lock(), False
        self.compiled = None if self._unranked else self._variant(())

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        if self.compiled is not None:
            return self.compiled.run(feeds, outputs, out=out)
        if missing := [name for name in self._unranked if name not in feeds]:
            raise InputError(f"missing input {', '.join(map(repr, missing))}")
        with self._lock:  # or another thread could evict the variant
            shapes = tuple(np.shape(feeds[name]) for name in self._unranked)
            return self._variant(shapes).run(feeds, outputs, out=out)

    def _variant(self, shapes: tuple[tuple[int, ...], ...]) -> Model:
        if self._closed:
            raise ClosedError("the model is closed")
        if shapes not in self._variants:
            pins: dict[str, Any] = {**self._sizes, **dict(zip(self._unranked, shapes))}
            self._variants[shapes] = self._compile(self._source, shapes=pins, **self._options)
            if len(self._variants) > MOST_VARIANTS:
                self._variants.pop(next(iter(self._variants))).close()
        return self._variants[shapes]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            close_all(model.close for model in self._variants.values())
