"""Works out symbolic sizes from the shapes of values."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from tensmith.base.errors import InputError
from tensmith.ir.expr.size import OPERATORS, Atom, Check, Operation, Size, leaves
from tensmith.ir.graph.graph import Graph
from tensmith.ir.graph.types import TensorType, TupleType, Type, lone_symbol

Sizes: TypeAlias = dict[Atom, int]


def value_of(size: Size, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    total = 0
    for monomial, term in size.terms:
        for atom in monomial:
            if isinstance(atom, Operation):
                factor = OPERATORS[atom.operator](value_of(atom.left, sizes), value_of(atom.right, sizes))
                assert isinstance(factor, int)
                term *= factor
            else:
                term *= sizes[atom]
        total += term
    return total


def enforce(checks: Iterable[Check], sizes: Sizes) -> None:
    for check in checks:
        if value_of(check.margin, sizes) < 0:
            raise InputError(check.message.format(*(value_of(value, sizes) for value in check.values)))


def match(values: Iterable[tuple[str, Any, Type]], sizes: Sizes) -> None:
    """Bind the symbols that `sizes` lacks, then check every other size. Each value has a description."""
    tensors: list[tuple[str, tuple[int, ...], TensorType]] = []
    pending = [*values][::-1]
    while pending:
        what, value, type_ = pending.pop()
        if isinstance(type_, TupleType):
            pending += [(what, *pair) for pair in zip(value, type_.fields)][::-1]
        elif isinstance(type_, TensorType) and value.shape != type_.shape:
            if value.ndim != len(type_.shape):
                raise InputError(f"{what} has shape {value.shape}, but must be {type_}")
            tensors.append((what, value.shape, type_))
            for found, size in zip(value.shape, type_.shape):
                if (atom := lone_symbol(size)) is not None:
                    sizes.setdefault(atom, found)
    for what, shape, type_ in tensors:
        for found, size in zip(shape, type_.shape):
            if value_of(size, sizes) != found:
                known = "".join(f", with {atom} = {sizes[atom]}" for atom in sorted(leaves(size)))
                raise InputError(f"{what} has shape {shape}, but must be {type_}{known}")


def bind_inputs(graph: Graph, arrays: Sequence[NDArray[Any] | None]) -> Sizes:
    """The symbols that a graph's inputs bind. None stands for an input's default."""
    sizes: Sizes = {}
    given = [(node, array) for node, array in zip(graph.inputs, arrays) if array is not None]
    match([(f"input '{node.name}'", array, node.type) for node, array in given], sizes)
    return sizes
