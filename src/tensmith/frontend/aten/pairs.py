"""A complex tensor is two real ones. Outside a graph, its parts lie along one more axis."""

from dataclasses import dataclass
from typing import Any

import torch

from tensmith.base.dtypes import DType
from tensmith.frontend.aten.call import tensor
from tensmith.ir.graph.node import Node
from tensmith.ops.movement import concat, expand, reshape, reshaped, sliced


@dataclass(frozen=True)
class Complex:
    real: Node
    imag: Node


def as_complex(value: Any, dtype: DType) -> Complex:
    """A tensor, a size or a number, with parts of this type."""
    if isinstance(value, Complex | complex):
        return Complex(tensor(value.real, dtype), tensor(value.imag, dtype))
    real, zero = tensor(value, dtype), tensor(0, dtype)
    return Complex(real, expand(zero, shape=real.shape) if real.rank else zero)


def parted(x: Node) -> Complex:
    return Complex(*(reshape(sliced(x, x.rank - 1, part, 1), shape=x.shape[:-1]) for part in range(2)))


def joined(z: Complex) -> Node:
    return concat(*(reshaped(x, (*x.shape, 1)) for x in (z.real, z.imag)), axis=z.real.rank)


def make_interface_real(graph: Any) -> None:
    """Have an FX graph take and give `view_as_real` of each of its complex inputs and results."""
    aten, inputs, output = torch.ops.aten, graph.find_nodes(op="placeholder"), graph.output_node()
    for node in filter(_is_complex, inputs):
        with graph.inserting_after(inputs[-1]):
            whole = graph.call_function(aten.view_as_complex.default, (node,))
        node.replace_all_uses_with(whole, lambda user, whole=whole: user is not whole)
        whole.meta["val"], node.meta["val"] = node.meta["val"], _parts_of(node)
    for node in filter(_is_complex, output.all_input_nodes):
        with graph.inserting_before(output):
            parts = graph.call_function(aten.view_as_real.default, (node,))
        parts.meta["val"] = _parts_of(node)
        output.replace_input_with(node, parts)


def _is_complex(node: Any) -> bool:
    return bool(torch.is_tensor(example := node.meta.get("val")) and example.is_complex())


def _parts_of(node: Any) -> Any:
    example = node.meta["val"]
    return torch.view_as_real(example.conj() if example.is_conj() else example)
