"""Which nodes compile, and how PyTorch should decompose a program to arrive at them."""

import re
from typing import Any

import torch
from torch._decomp import core_aten_decompositions

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.frontend.aten import operators  # noqa: F401  (fills the table)
from tensmith.frontend.aten.call import converter_of, label
from tensmith.frontend.aten.sizes import SYMBOLIC

_STRUCTURAL = ("getitem", "cond", "aten._assert_scalar.default")
# Their decompositions would hide them from the kernels and compositions that Tensmith has for them.
_KEPT_WHOLE = re.compile(
    r"linear|matmul|scaled_dot_product_attention|_scaled_dot_product_flash_attention_for_cpu|silu|softplus"
    r"|_?upsample_(nearest(_exact)?|linear|bilinear|trilinear|bicubic)[123]d"
)


def decompositions() -> dict[Any, Any]:
    """The table for AOTAutograd and for export."""
    table = dict(core_aten_decompositions())
    return {
        op: rule for op, rule in table.items() if not _KEPT_WHOLE.fullmatch(op.__name__.partition(".")[0])
    }


def refusal(node: Any) -> str | None:
    """Why an FX node cannot be compiled, or None. Its converter may yet refuse a rare form of it."""
    if not node.op.startswith("call"):
        return None
    if not (converter_of(node.target) or label(node.target) in _STRUCTURAL or _computes_a_size(node)):
        return "it has no converter"
    values = torch.utils._pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    if reason := next(filter(None, map(_tensor_refusal, values)), None):
        return reason
    if label(node.target) == "cond":
        branches = (getattr(node.graph.owning_module, each.target) for each in node.args[1:3])
        for inner in (each for branch in branches for each in branch.graph.nodes):
            if reason := refusal(inner):
                return f"a branch uses {label(inner.target)}: {reason}"
    return None


def _computes_a_size(node: Any) -> bool:
    """Python's arithmetic, or a question about a layout. Other numbers, such as `equal`'s, read data."""
    name = label(node.target)
    is_plain = not isinstance(node.target, torch._ops.OpOverload) or name.startswith("aten.sym_")
    return is_plain and isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def _tensor_refusal(value: Any) -> str | None:
    if not torch.is_tensor(value):
        return None
    if value.device.type != "cpu" or value.layout is not torch.strided or value.is_nested:
        return f"only dense CPU tensors are supported, not {value.layout} on {value.device}"
    name = str(value.dtype).removeprefix("torch.")
    return None if name in TENSOR_DTYPES else f"tensors of type {name} are not supported"
