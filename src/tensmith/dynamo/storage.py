"""`as_strided` addresses memory, of which its operand may be only a part."""

from typing import Any

import torch

from tensmith.dynamo.nodes import argument, aten, base_of, value_of


def rebase_strided_views(graph: Any) -> None:
    """Take each from the tensor that owns the memory, where the graph itself has made that one."""
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        base, example = base_of(node), value_of(node)
        offset = argument(node, "storage_offset")
        offset = example.storage_offset() if offset is None else offset
        if base.op == "placeholder" or isinstance(offset, torch.SymInt):
            continue
        if _kind(value_of(base)) == _kind(example):
            node.args, node.kwargs = (base, argument(node, "size"), argument(node, "stride"), offset), {}


def _kind(example: Any) -> object:
    return example.dtype, example.is_neg(), example.is_conj()
