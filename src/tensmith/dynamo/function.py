"""A Core ATen graph as a function of tensors, among which are its parameters and buffers.

Those are compiled in, and so packed. One that is later found changed becomes an ordinary input for good,
at the cost of one more compilation, and the others stay packed.
"""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensmith.api.compiling import cached_model
from tensmith.api.model import Model
from tensmith.api.options import Options
from tensmith.api.traced import traced_writer
from tensmith.dynamo.checksums import Snapshot, checksum_model
from tensmith.frontend.aten.tensors import array_of, tensor_of
from tensmith.frontend.aten.traced import Traced
from tensmith.ops.movement import inverse

_MOST_VARIANTS = 64


@dataclass(frozen=True)
class _Variant:
    model: Model
    packed: dict[int, Snapshot]  # by the argument's position
    fed: dict[str, int]
    owners: list[weakref.ref[Any]]


class CompiledFunction:
    """Modules of one class share a graph, so there is a variant for each set of parameters."""

    _boxed_call = True  # PyTorch passes the arguments as one list

    def __init__(
        self, module: Any, static: Sequence[int], options: Options, threads: int | None, reads_contents: bool
    ) -> None:
        self._options, self._threads = options, threads
        self._results = [
            x.meta["val"] if hasattr(x, "meta") else x for x in module.graph.output_node().args[0]
        ]
        names = [None if x is None else f"output_{number}" for number, x in enumerate(self._results)]
        # Code that follows may rely on the strides that PyTorch would have given, as `view` does.
        orders = {name: _order(x) for name, x in zip(names, self._results) if name and torch.is_tensor(x)}
        orders = {name: order for name, order in orders.items() if list(order) != sorted(order)}
        self._traced = Traced(module, {}, names, orders)
        self._names, examples = list(self._traced.examples), list(self._traced.examples.values())
        self._static = [place for place in static if _has_fixed_layout(examples[place])]
        self._summer = checksum_model(threads) if reads_contents and self._static else None
        self._variants: dict[tuple[int, ...], _Variant] = {}
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        variant = self._variant(arguments)
        fed = {name: arguments[place] for name, place in variant.fed.items()}
        arrays = iter(
            variant.model.run({name: array_of(x) if torch.is_tensor(x) else x for name, x in fed.items()})
        )
        results: list[Any] = []
        for name, example in zip(self._traced.outputs, self._results):
            if name is None:
                results.append(None)
            elif torch.is_tensor(example):
                result, order = tensor_of(next(arrays)), self._traced.orders.get(name)
                results.append(result if order is None else result.permute(inverse(order)))
            else:
                number = next(arrays).item()
                results.append(bool(number) if isinstance(example, torch.SymBool) else number)
        return results

    def _variant(self, arguments: list[Any]) -> _Variant:
        """One that is dropped is not closed, as another thread may be running it: its last user frees it."""
        key = tuple(id(arguments[place]) for place in self._static)
        with self._lock:
            if (variant := self._variants.get(key)) and _is_alive(variant):  # or the ids were reused
                unchanged = [
                    place for place, held in variant.packed.items() if held.matches(arguments[place])
                ]
                if len(unchanged) == len(variant.packed):
                    return variant
            else:
                unchanged = self._inherited(arguments)
            self._variants = {k: v for k, v in self._variants.items() if k != key and _is_alive(v)}
            if len(self._variants) >= _MOST_VARIANTS:
                del self._variants[next(iter(self._variants))]
            self._variants[key] = variant = self._compile(arguments, unchanged)
            return variant

    def _inherited(self, arguments: list[Any]) -> list[int]:
        """What to pack for new tensors. Those that took the place of dead ones may soon be replaced too."""
        for variant in self._variants.values():
            owners = [owner() for owner in variant.owners]
            same = [p for p, owner in zip(self._static, owners) if owner is arguments[p]]
            if same and not _is_alive(variant):
                return [place for place in same if place in variant.packed]
        return self._static

    def _compile(self, arguments: list[Any], packed: Sequence[int]) -> _Variant:
        weights = {self._names[place]: arguments[place] for place in packed}
        for weight in weights.values():
            array_of(weight)  # refuses what is not in this CPU's memory, before a snapshot reads it
        snapshots = {place: Snapshot(arguments[place], self._summer) for place in packed}
        content, write = traced_writer(replace(self._traced, weights=weights), self._options)
        model = cached_model(content, self._options, self._threads, write)
        fed = {info.name: self._names.index(info.name) for info in model.inputs}
        return _Variant(model, snapshots, fed, [weakref.ref(arguments[place]) for place in self._static])


def _is_alive(variant: _Variant) -> bool:
    return all(owner() is not None for owner in variant.owners)


def _has_fixed_layout(example: Any) -> bool:
    return torch.is_tensor(example) and all(str(n).isdecimal() for n in (*example.shape, *example.stride()))


def _order(example: Any) -> tuple[int, ...]:
    """Its axes, from the outermost in memory."""
    return tuple(range(example.ndim)) if example.is_contiguous() else tuple(example.dim_order())
