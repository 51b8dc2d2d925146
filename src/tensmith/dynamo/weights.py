"""Chooses the parameters and buffers to compile in.

Packing a weight makes its products faster, but each call must then check that it has not changed. Any other
is read where it lies, so it is always current.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tensmith.backends.cpu.kernels.gemm.gemv import MOST_ROWS
from tensmith.dynamo import nodes
from tensmith.dynamo.nodes import aten, value_of
from tensmith.dynamo.settings import Settings
from tensmith.frontend.aten.support import refusal

_RIGHT_OPERANDS = {aten.mm.default: 1, aten.bmm.default: 1, aten.addmm.default: 2}


def worth_packing(graph: Any, weights: Iterable[Any], settings: Settings) -> set[Any]:
    if settings.device != "cpu" and settings.reads_contents:  # only a CPU's memory has checksums
        return set()
    packable = (node for node in weights if _can_pack(node) and str(value_of(node).device) == settings.device)
    origins = {node: {node} for node in packable}  # of values that only weights decide
    chosen: set[Any] = set()
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if all(x in origins for x in node.all_input_nodes) and not nodes.is_random(node):
            origins[node] = set().union(*(origins[x] for x in node.all_input_nodes))
        elif (found := [x for x in _gaining(node, settings) if x in origins]) and refusal(node) is None:
            chosen.update(*(origins[x] for x in found))
    return chosen


def needs_checksum(weight: Any, settings: Settings) -> bool:
    """Eager mode updates the statistics of a batch norm, and leaves their version counters as they were."""
    return settings.reads_contents or (value_of(weight).ndim == 1 and settings.device == "cpu")


def _can_pack(node: Any) -> bool:
    example = value_of(node)
    if not torch.is_tensor(example) or example.layout is not torch.strided:
        return False
    is_written = any(nodes.is_mutation(user) and user.args[0] is node for user in node.users)
    return not (is_written or nodes.symbols_in(example) or example._is_zerotensor())


def _gaining(node: Any, settings: Settings) -> Iterator[Any]:
    """The operands that are worth a check at each call."""
    if node.target is aten.convolution.default:
        yield node.args[1]
    elif node.target is aten._native_batch_norm_legit_no_training.default:
        if settings.device == "cpu":  # where its statistics can have checksums
            yield from node.all_input_nodes  # which fold into a scale and a shift
    elif (place := _RIGHT_OPERANDS.get(node.target)) is not None:
        # A product's own kernel packs a float32 weight for less than a checksum of it costs.
        example = value_of(node)
        streams = isinstance(rows := example.shape[-2], int) and rows <= MOST_ROWS
        if settings.rounds_weights or not settings.reads_contents or (example.itemsize < 4 and not streams):
            yield node.args[place]
