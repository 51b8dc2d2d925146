"""Regions on a GPU. Their tensors cross by DLPack, which also orders PyTorch's stream and Tensmith's."""

import weakref
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from tensmith.api.compiling import cached_model
from tensmith.api.options import Options
from tensmith.api.targets import opener_on
from tensmith.api.traced import traced_writer
from tensmith.dynamo.device import TorchTensor
from tensmith.dynamo.nodes import value_of
from tensmith.dynamo.region import feeder
from tensmith.frontend.aten.tensors import tensor_of
from tensmith.frontend.aten.traced import Traced


def device_among(devices: Collection[Any]) -> str:
    """Where a graph with tensors on these devices is compiled: on its GPU, if it has just one."""
    gpus = [device for device in devices if device.type == "cuda"]
    return f"cuda:{gpus[0].index}" if len(gpus) == 1 else "cpu"


def nodes_elsewhere(graph: Any, device: str) -> dict[Any, str]:
    """Those that PyTorch must run for where their tensors are, and why. Any may read a CPU's scalar."""
    found = {}
    for node in graph.nodes:
        read = _tensors([*map(value_of, node.all_input_nodes)])
        tensors = [*_tensors(value_of(node)), *(x for x in read if x.ndim or not x.is_cpu)]
        if others := sorted({str(x.device) for x in tensors} - {device}):
            found[node] = f"it has a tensor on {others[0]}, and the graph is compiled for {device}"
    return found


class GpuRegion:
    """Stands where a `Region` does."""

    def __init__(self, traced: Traced, options: Options, device: str) -> None:
        content, write = traced_writer(traced, options)
        self.model = cached_model(content, options, None, write, opener_on(device))
        weakref.finalize(self, self.model.close).atexit = False
        self._device, examples = torch.device(device), traced.examples
        self.inputs = [info.name for info in self.model.inputs]
        self._feeders = [feeder(examples[info.name], len(info.shape)) for info in self.model.inputs]

    def run(self, *operands: Any) -> list[Any]:
        values = (feed(x) for feed, x in zip(self._feeders, operands))
        feeds = {name: x.tensor if type(x) is TorchTensor else x for name, x in zip(self.inputs, values)}
        with torch.cuda.device(self._device):  # PyTorch lends only the current device's tensors
            # The results are arrays if no feed was on the GPU. A copy is PyTorch's own, so it can be resized.
            results = (
                tensor_of(x) if type(x) is np.ndarray else torch.from_dlpack(x) for x in self.model.run(feeds)
            )
            return [x.to(self._device, copy=True) for x in results]


def _tensors(value: Any) -> list[Any]:
    return [x for x in tree_leaves(value) if torch.is_tensor(x)]
