"""The table of converters, and what each knows of the node that it converts.

A converter takes an `AtenCall` and then the operator's own arguments. PyTorch has worked out every result's
type and shape already, so converters ask the call for those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from tensmith.base.dtypes import DType
from tensmith.frontend.aten.sizes import Sizes
from tensmith.frontend.aten.tensors import dtype_of
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Poly
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.creation import scalar
from tensmith.ops.precision import convert

F = TypeVar("F", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(*names: str) -> Callable[[F], F]:
    """A name such as `sum` stands for every overload, and one such as `max.dim` for one."""

    def register(converter: F) -> F:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def converter_of(target: Any) -> Callable[..., Any] | None:
    if getattr(target, "namespace", None) != "aten":
        return CONVERTERS.get(str(target))
    return CONVERTERS.get(target.__name__) or CONVERTERS.get(target.__name__.partition(".")[0])


def label(target: Any) -> str:
    """What a node calls, as messages name it."""
    return str(target if isinstance(target, torch._ops.OpOverload) else getattr(target, "__name__", target))


@dataclass(frozen=True)
class AtenCall:
    node: Any  # FX's
    sizes: Sizes
    number: int = 0  # of the result that it describes

    def result(self, number: int) -> "AtenCall":
        return replace(self, number=number)

    @property
    def example(self) -> Any:
        """The result, as a tensor with no data."""
        value = self.node.meta["val"]
        return value[self.number] if isinstance(value, list | tuple) else value

    @property
    def dtype(self) -> DType:
        return dtype_of(self.example.dtype)

    @property
    def shape(self) -> Shape:
        return tuple(map(self.sizes.value, self.example.shape))

    def operand(self, position: int) -> Any:
        """An argument as PyTorch sees it."""
        argument = self.node.args[position]
        return argument.meta["val"] if hasattr(argument, "meta") else argument


def tensor(value: Any, dtype: DType) -> Node:
    """A tensor, a size or a number as a tensor of this type. Integers wrap, as in PyTorch."""
    if isinstance(value, Poly):
        return scalar(value, dtype)
    return convert(value if isinstance(value, Node) else constant(value), dtype)


def axis_of(dim: int, x: Node) -> int:
    """PyTorch has checked its range, and lets a scalar have the axis 0."""
    return dim % max(x.rank, 1)


def axes_of(dims: int | Sequence[int] | None, x: Node) -> tuple[int, ...]:
    """Sorted. None at all means every axis."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return tuple(sorted(dim % x.rank for dim in chosen)) if x.rank else ()
