"""The table of converters, and what each knows of the node that it converts.

A converter takes an `AtenCall` and then the operator's own arguments. PyTorch has worked out every result's
type and shape already, so converters ask the call for those.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import torch

from tensmith.base.dtypes import DType
from tensmith.frontend.aten.sizes import Sizes
from tensmith.frontend.aten.tensors import part_dtype
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Poly
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.creation import scalar
from tensmith.ops.movement import expand
from tensmith.ops.precision import convert

F = TypeVar("F", bound=Callable[..., Any])

Table: TypeAlias = dict[str, Callable[..., Any]]

CONVERTERS: Table = {}
COMPLEX_CONVERTERS: Table = {}  # for nodes that take or give a complex tensor


def _registering(table: Table, names: Sequence[str]) -> Callable[[F], F]:
    def register(converter: F) -> F:
        table.update(dict.fromkeys(names, converter))
        return converter

    return register


def converts(*names: str) -> Callable[[F], F]:
    """A name such as `sum` stands for every overload, and one such as `max.dim` for one."""
    return _registering(CONVERTERS, names)


def converts_complex(*names: str) -> Callable[[F], F]:
    return _registering(COMPLEX_CONVERTERS, names)


def converter_of(target: Any, table: Table = CONVERTERS) -> Callable[..., Any] | None:
    if getattr(target, "namespace", None) != "aten":
        return table.get(str(target))
    return table.get(target.__name__) or table.get(target.__name__.partition(".")[0])


def examples_around(node: Any) -> list[Any]:
    """The tensors that an FX node takes and gives."""
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    return [value for value in torch.utils._pytree.tree_leaves(values) if torch.is_tensor(value)]


def table_for(node: Any) -> Table:
    has_complex = any(x.is_complex() for x in examples_around(node))
    return COMPLEX_CONVERTERS if has_complex or complex in map(type, node.args) else CONVERTERS


def label(target: Any) -> str:
    """What a node calls, as messages name it."""
    return str(target if isinstance(target, torch._ops.OpOverload) else getattr(target, "__name__", target))


@dataclass(frozen=True)
class AtenCall:
    node: Any  # FX's
    sizes: Sizes
    values: Mapping[Any, Any]  # of the earlier FX nodes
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
        """For a complex result, that of its parts."""
        return part_dtype(self.example.dtype)

    @property
    def shape(self) -> Shape:
        return tuple(map(self.sizes.value, self.example.shape))

    @property
    def name(self) -> str:
        """The operator's, with no namespace or overload."""
        return str(self.node.target.__name__).partition(".")[0]

    def zeros(self, number: int) -> Node:
        """For a result that holds nothing."""
        part = self.result(number)
        return expand(scalar(0, part.dtype), shape=part.shape)

    def reads(self, number: int) -> bool:
        """Whether anything uses this one of the results."""
        return any(user.args[1:] == (number,) and user.users for user in self.node.users)

    def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The arguments by their names in the schema, with defaults for those that are left out."""
        declared = self.node.target._schema.arguments
        return {
            x.name: arguments[n] if n < len(arguments) else x.default_value for n, x in enumerate(declared)
        }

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
