"""One compiled region, as a function of PyTorch's tensors and numbers."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tensmith.api.compiling import cached_model
from tensmith.api.options import Options
from tensmith.api.traced import traced_writer
from tensmith.dynamo.device import TorchTensor, open_for_torch
from tensmith.frontend.aten.tensors import tensor_of
from tensmith.frontend.aten.traced import Traced


class Region:
    def __init__(
        self, traced: Traced, options: Options, threads: int | None, updates: Mapping[str, int]
    ) -> None:
        """Each input in `updates` may become the result at its place, with only the new part written."""
        options = replace(options, donate=tuple(sorted(updates)))
        content, write = traced_writer(traced, options)
        self.model = cached_model(content, options, threads, write, open_for_torch)
        weakref.finalize(self, self.model.close).atexit = False
        examples = traced.examples
        self.inputs = [info.name for info in self.model.inputs]
        self._feeders = [feeder(examples[info.name], len(info.shape)) for info in self.model.inputs]
        self._updates = updates

    def run(self, *operands: Any) -> list[Any]:
        """Takes a value for each of `inputs`, and gives contiguous tensors."""
        feeds = {name: feed(x) for name, feed, x in zip(self.inputs, self._feeders, operands)}
        results: list[Any] = self.model.run(feeds)
        for name, place in self._updates.items():  # the compiler may have given its memory to another result
            if (old := feeds[name]) is not results[place]:
                results = [
                    TorchTensor(x.tensor.clone()) if x is old and type(x) is TorchTensor else x
                    for x in results
                ]
        # A region with control flow leaves its results in arrays.
        return [x.tensor if type(x) is TorchTensor else tensor_of(x).clone() for x in results]


def feeder(example: Any, rank: int) -> Callable[[Any], object]:
    if not torch.is_tensor(example):
        return _extent if rank else lambda number: number
    return _resolved if example.is_neg() or example._is_zerotensor() else _dense


def _dense(tensor: Any) -> TorchTensor:
    return TorchTensor(tensor.contiguous())


def _resolved(tensor: Any) -> TorchTensor:
    """For a tensor whose memory does not hold its values."""
    return TorchTensor(tensor.clone(memory_format=torch.contiguous_format))


def _extent(size: int) -> object:
    return np.empty((size, 0), np.uint8)
