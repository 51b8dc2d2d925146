"""What the back end needs to know about a node of a functional ATen graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tensmith.frontend.aten.sizes import SYMBOLIC

aten = torch.ops.aten


def value_of(node: Any) -> Any:
    """Its result as it was traced: tensors with no data, and symbolic numbers."""
    return node.meta.get("val")


def is_operator(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def is_item(node: Any) -> bool:
    """Whether it picks one of another node's results."""
    return node.target is operator.getitem


def is_view(node: Any) -> bool:
    """Whether its result shares the memory of its first operand."""
    if is_item(node):
        return is_view(node.args[0])
    return is_operator(node) and (node.target.is_view or node.target is aten._unsafe_view.default)


def base_of(node: Any) -> Any:
    while is_view(node):
        node = node.args[0]
    return node


def is_mutation(node: Any) -> bool:
    """AOTAutograd leaves only those of the graph's inputs, at its end."""
    return is_operator(node) and node.target._schema.is_mutable


def is_arithmetic(node: Any) -> bool:
    """Whether it computes a number from other numbers, or from a tensor's layout."""
    if node.op != "call_function" or is_item(node) or not isinstance(value_of(node), (*SYMBOLIC, int, float)):
        return False
    return is_layout_query(node) or not isinstance(node.target, torch._ops.OperatorBase)


def is_layout_query(node: Any) -> bool:
    return is_operator(node) and node.target.name().startswith("aten::sym_")


def argument(node: Any, name: str, default: Any = None) -> Any:
    """An operator's argument, however it was passed. `default` is for an operator that has no such one."""
    for place, declared in enumerate(node.target._schema.arguments):
        if declared.name == name:
            return (
                node.args[place] if place < len(node.args) else node.kwargs.get(name, declared.default_value)
            )
    return default


def is_random(node: Any) -> bool:
    """Whether it draws from PyTorch's generator. Attention and the like do only if they drop out."""
    if not is_operator(node) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    switches = ("dropout_p", "dropout", "train", "training")
    return all(argument(node, name) != 0 for name in switches)


def numbers_in(value: Any) -> Iterator[Any]:
    """The symbolic numbers in a result, which include its tensors' layouts."""
    for leaf in tree_leaves(value):
        parts = (leaf,)
        if torch.is_tensor(leaf) and leaf.layout is torch.strided and not leaf.is_nested:
            parts = (*leaf.shape, *leaf.stride(), leaf.storage_offset())
        yield from (part for part in parts if isinstance(part, SYMBOLIC))


def symbols_in(value: Any) -> set[Any]:
    """A condition counts as it was written, since PyTorch may have assumed it since."""
    return {
        symbol
        for number in numbers_in(value)
        for symbol in (
            number.node._expr if isinstance(number, torch.SymBool) else number.node.expr
        ).free_symbols
    }


def is_symbol(number: Any, symbol: Any) -> bool:
    """Whether it is just that, before or after PyTorch's replacements."""
    return isinstance(number, SYMBOLIC) and symbol in (number.node._expr, number.node.expr)
