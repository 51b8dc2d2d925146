"""Decides which kernels may take subnormal numbers as zero, which spares products a slow path on x86."""

import numpy as np

from tensmith.base.dtypes import float32
from tensmith.compiler.fusion.group import Group
from tensmith.ir.expr.scalar import Primitive
from tensmith.ir.graph.node import Node

_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


def may_flush_subnormals(group: Group) -> bool:
    """The mode covers the whole kernel, so all that is fused with the product must be able to bear it."""
    product = group.product
    return product is not None and product.dtype is float32 and not any(map(_needs_them, group.members))


def _needs_them(node: Node) -> bool:
    """A logarithm or a power magnifies them, and a constant that small is there to keep zero away."""
    return any(map(_is_subnormal, node.inputs)) or any(
        isinstance(part, Primitive) and part.name in ("log", "pow") for part in node.definition.parts
    )


def _is_subnormal(node: Node) -> bool:
    if node.data is None or node.size != 1:
        return False
    return bool(0 < abs(node.data.item()) < _SMALLEST_NORMAL)
