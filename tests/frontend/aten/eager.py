"""Compares exported programs with eager PyTorch."""

import torch
from torch.utils._pytree import tree_leaves

import tensmith
from tensmith.frontend.aten.tensors import tensor_of


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs, dynamic=None):
    """`dynamic` has an entry for each input."""
    return torch.export.export(Function(function), inputs, dynamic_shapes=dynamic and (tuple(dynamic),))


def run(model, inputs):
    return [tensor_of(x) for x in model.run({info.name: x for info, x in zip(model.inputs, inputs)})]


def assert_matches(function, *samples, dynamic=None):
    """Export for the first sample of inputs, compile once, and check every sample."""
    with tensmith.compile(export(function, samples[0], dynamic)) as model, torch.no_grad():
        for inputs in samples:
            torch.testing.assert_close(run(model, inputs), tree_leaves(function(*inputs)), equal_nan=True)
