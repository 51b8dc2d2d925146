"""Tells the user what was left to PyTorch."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import label


class FallbackWarning(UserWarning):
    """`operators` names what PyTorch will run."""

    operators: tuple[str, ...] = ()


def name_of(node: Any) -> str:
    """The operator that the user wrote, and not PyTorch's wrapper for its effects or mutations."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return label(next((x for x in node.args if isinstance(x, torch._ops.OpOverload)), node.target))
    return label(node.target)


def report(reasons: Mapping[str, str], allowed: bool) -> None:
    """`reasons` says why each operator is not compiled."""
    if not reasons:
        return
    operators: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        operators.setdefault(reason, []).append(name)
    listed = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in operators.items())
    if not allowed:
        raise UnsupportedError(f"these PyTorch operators are not supported: {listed}")
    warning = FallbackWarning(f"Tensmith leaves these operators to PyTorch: {listed}")
    warning.operators = tuple(reasons)
    warnings.warn(warning, stacklevel=1)
