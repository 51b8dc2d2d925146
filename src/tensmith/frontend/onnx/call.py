"""What a converter knows of the node that it converts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensmith.base.errors import UnsupportedError
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Symbol
from tensmith.ir.graph.evaluate import Array, evaluate, is_foldable, static_shape
from tensmith.ir.graph.graph import ancestors
from tensmith.ir.graph.known import known_elements
from tensmith.ir.graph.node import Node, require


@dataclass(frozen=True)
class Call:
    version: int  # the opset in which this form of the operator first appeared
    attributes: Mapping[str, Any]
    outputs: Sequence[str]  # empty where the model does not want one

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute that is optional, or that only some versions have."""
        return self.attributes.get(name, default)

    def choice(self, name: str, *choices: Any) -> Any:
        """An attribute that must be one of `choices`. The first is the default."""
        value = self.get(name, choices[0])
        require(value in choices, f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")
        return value

    def flag(self, name: str) -> bool:
        """An attribute that must be 0 or 1: engines disagree on what other values mean."""
        return bool(self.choice(name, 0, 1))

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and self.outputs[output] != ""

    def array(self, operand: Node, what: str) -> Array:
        """The contents of an operand that must be known at compile time."""
        nodes = ancestors([operand])
        for node in nodes:
            if node.is_input:
                raise UnsupportedError(
                    f"its {what} must be known at compile time, but depends on the input {node.name!r}"
                )
        if not all(map(is_foldable, nodes)):
            atoms = (atom for node in nodes if node.formula for atom in node.formula.atoms)
            names = sorted({atom.name for atom in atoms if isinstance(atom, Symbol)})
            reason = f"depends on {', '.join(names)}: pin that in `shapes`" if names else "is too large"
            raise UnsupportedError(f"its {what} must be known at compile time, but {reason}")
        return evaluate(operand)

    def sizes(self, operand: Node, what: str) -> Shape:
        """The elements of an integer scalar or vector, which may be symbolic sizes."""
        require(operand.rank <= 1, f"its {what} must be a vector, but is {operand}")
        known = known_elements(operand)
        return tuple(self.array(operand, what).ravel().tolist()) if known is None else known

    def integers(self, operand: Node | None, what: str) -> tuple[int, ...] | None:
        """An operand that was the attribute `what` in older opsets, from whichever is there."""
        if operand is None:
            attribute: tuple[int, ...] | None = self.get(what)
            return attribute
        values = self.sizes(operand, what)
        if not all(isinstance(value, int) for value in values):
            raise UnsupportedError(f"its {what} must be fixed, but is {list(values)}: pin that in `shapes`")
        return static_shape(values)


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end, as one that does not."""
    require(-rank <= axis < rank, f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    result = tuple(axis_of(axis, rank) for axis in axes)
    require(len(set(result)) == len(result), f"the axes {list(result)} repeat")
    return result


def require_fits(operand: Node, shape: Shape, what: str) -> None:
    """Insist that `operand` broadcasts to `shape` without stretching it."""
    pairs = zip(reversed(operand.shape), reversed(shape))
    fits = all(
        own in (1, size) or not (isinstance(own, int) and isinstance(size, int)) for own, size in pairs
    )
    require(operand.rank <= len(shape) and fits, f"its {what} is {operand}, which does not fit {list(shape)}")
