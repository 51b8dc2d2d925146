"""Which nodes compile, and how PyTorch should decompose a program to arrive at them."""

import re
from functools import partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.frontend.aten import operators  # noqa: F401  (fills the table)
from tensmith.frontend.aten.call import COMPLEX_CONVERTERS, converter_of, examples_around, label, table_for
from tensmith.frontend.aten.sizes import SYMBOLIC

_STRUCTURAL = ("getitem", "cond", "aten._assert_scalar.default")
# Their decompositions would hide them from the kernels and compositions that Tensmith has for them.
_KEPT_WHOLE = re.compile(
    r"linear|matmul|scaled_dot_product_attention|_scaled_dot_product_flash_attention_for_cpu|silu|softplus"
    r"|_?upsample_(nearest(_exact)?|linear|bilinear|trilinear|bicubic)[123]d"
    r"|nll_loss(2d)?_backward|lstm|gru|rnn_tanh|rnn_relu"
)
# PyTorch has decompositions of these too, though Core ATen does not use them.
_BEYOND_CORE = ("_addmm_activation", "batch_norm_backward", "tril_indices", "triu_indices")


def decompositions() -> dict[Any, Any]:
    """The table for AOTAutograd and for export."""
    table = dict(core_aten_decompositions())
    table |= get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE])
    table |= {
        op: partial(_linspace, rule) for op, rule in table.items() if op.__name__.startswith("linspace.")
    }
    return {op: rule for op, rule in table.items() if not _is_kept_whole(op)}


def _linspace(usual: Any, start: Any, end: Any, steps: Any, **kind: Any) -> Any:
    """For integers, eager mode truncates the ends and steps in float64. Its decomposition does not."""
    dtype = kind.get("dtype")
    if dtype is None or dtype.is_floating_point or dtype.is_complex or steps < 2:
        return usual(start, end, steps, **kind)
    start, end = (x.to(dtype).double() if torch.is_tensor(x) else torch.sym_int(x) for x in (start, end))
    at, step = (
        torch.arange(steps, dtype=torch.float64, device=kind.get("device")),
        (end - start) / (steps - 1),
    )
    return torch.where(at < steps // 2, start + step * at, end - step * (steps - 1 - at)).to(dtype)


def _is_kept_whole(op: Any) -> bool:
    return bool(_KEPT_WHOLE.fullmatch(op.__name__.partition(".")[0]) and converter_of(op))


def refusal(node: Any) -> str | None:
    """Why an FX node cannot be compiled, or None. Its converter may yet refuse a rare form of it."""
    if not node.op.startswith("call"):
        return None
    if not (label(node.target) in _STRUCTURAL or _computes_a_size(node)):
        if not (converter_of(node.target) or converter_of(node.target, COMPLEX_CONVERTERS)):
            return "it has no converter"
        if not converter_of(node.target, table_for(node)):
            return "it has no converter for complex tensors"
    if reason := next(filter(None, map(_tensor_refusal, examples_around(node))), None):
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
    if value.device.type not in ("cpu", "cuda") or value.layout is not torch.strided or value.is_nested:
        return f"only dense CPU and CUDA tensors are supported, not {value.layout} on {value.device}"
    name = str(value.dtype).removeprefix("torch.")
    is_known = name in TENSOR_DTYPES or name in ("complex64", "complex128")
    return None if is_known else f"tensors of type {name} are not supported"
