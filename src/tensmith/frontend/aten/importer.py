"""Converts the nodes of a functional FX graph, in order."""

import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from tensmith.base.dtypes import boolean
from tensmith.base.errors import TensmithError, UnsupportedError
from tensmith.frontend.aten.call import AtenCall, converter_of, label, table_for, tensor
from tensmith.frontend.aten.pairs import Complex, parted
from tensmith.frontend.aten.sizes import Sizes
from tensmith.frontend.aten.support import refusal
from tensmith.frontend.aten.tensors import array_of, part_dtype
from tensmith.ir.expr.size import Check, Size, at_most
from tensmith.ir.graph.control import field, if_, keep, make_tuple, parameter, recording
from tensmith.ir.graph.graph import trace
from tensmith.ir.graph.node import Node, constant, escape, origin
from tensmith.ops.blocks import Block
from tensmith.ops.broadcasting import broadcast_shapes
from tensmith.ops.creation import settle
from tensmith.ops.movement import expand, reshaped

# Where and how a result is stored, which its type and the compiler decide.
_STORAGE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


class UnsupportedNodeError(UnsupportedError):
    """A converter has refused the form in which it found its operator."""

    node_name: str = ""  # in the outermost graph


def require_supported(module: Any) -> None:
    """Name all the operators that are refused, and not only the first."""
    refused = Counter((_operator_of(node), why) for node in module.graph.nodes if (why := refusal(node)))
    if refused:
        listed = "; ".join(
            f"{name} ({count} node{'s' * (count > 1)}): {why}" for (name, why), count in refused.items()
        )
        raise UnsupportedError(f"these PyTorch operators are not supported: {listed}")


def _operator_of(node: Any) -> str:
    """The one that the program called, which PyTorch wraps if it has an effect."""
    return label(node.args[1] if label(node.target) == "with_effects" else node.target)


def _refused(node: Any, reason: str) -> UnsupportedNodeError:
    error = UnsupportedNodeError(f"node {node.name!r} ({label(node.target)}): {reason}")
    error.node_name = node.name
    return error


def _require_results(call: AtenCall, given: Sequence[Any]) -> None:
    """A converter may leave out results that few programs read."""
    for number, example in enumerate(call.node.meta["val"]):
        if example is not None and (number >= len(given) or given[number] is None) and call.reads(number):
            raise UnsupportedError(f"its result {number} is not supported")


def _held(value: Any) -> Any:
    """What a module holds: a tensor, or a branch."""
    if not torch.is_tensor(value):
        return value
    return parted(constant(array_of(value))) if value.is_complex() else constant(array_of(value))


class Importer:
    def __init__(self) -> None:
        self.sizes = Sizes()
        self.checks: list[Check] = []

    def require(self, margin: Size, message: str, *values: Size) -> None:
        """Each run insists that `margin` is not negative."""
        if not at_most(0, margin):
            self.checks.append(Check(margin, message, values))

    def run(self, module: Any, arguments: Sequence[Any]) -> list[Any]:
        """The module's results, given a value for each placeholder. A `recording` must be open."""
        with Block().open() as block:
            results = self._run(module, arguments)
        keep(block.kept)
        self.checks += block.checks
        return results

    def _run(self, module: Any, arguments: Sequence[Any]) -> list[Any]:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = _held(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                given = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                try:
                    with origin([node.name]):
                        values[node] = self._typed(
                            node.meta.get("val"), self._convert(AtenCall(node, self.sizes, values), *given)
                        )
                except TensmithError as error:
                    raise _refused(node, str(error)) from None
                except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                    raise _refused(node, f"it cannot be imported in this form: {error!r}") from error
        results = torch.fx.node.map_arg(module.graph.output_node().args[0], values.__getitem__)
        if any(isinstance(result, Complex) for result in results):
            raise UnsupportedError("a complex tensor cannot leave compiled code")
        return list(results)

    def _convert(self, call: AtenCall, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        node = call.node
        match label(node.target):
            case "getitem":
                return arguments[0][arguments[1]]
            case "cond":
                return self._choose(*arguments)
            case "aten._assert_scalar.default":
                self.require(arguments[0] - 1, escape(arguments[1]))
                return None
        if converter := converter_of(node.target, table_for(node)):
            options = {name: value for name, value in keywords.items() if name not in _STORAGE}
            result = converter(call, *arguments, **options)
            if isinstance(result, list):
                _require_results(call, result)
            return result
        number = node.meta["val"]
        if isinstance(number, torch.SymBool):  # as it was written: PyTorch has since assumed it true
            return self.sizes.integer(number.node._expr)
        return self.sizes.value(number)

    def _choose(self, condition: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> list[Any]:
        if isinstance(condition, int):
            return self.run(then if condition else otherwise, operands)
        passed = list(dict.fromkeys(x for x in operands if isinstance(x, Node) and not x.is_constant))
        bodies = []
        for branch in (then, otherwise):
            inner = Importer()
            inner.sizes.known = dict(self.sizes.known)
            own = {x: parameter(f"operand_{number}", x.type) for number, x in enumerate(passed)}
            with recording() as kept:
                results = inner.run(branch, [own.get(x, x) for x in operands])
                result = make_tuple(*results)
            bodies.append(trace(list(own.values()), {"result": result}, inner.checks, kept))
        chosen = if_(reshaped(tensor(condition, boolean), ()), bodies[0], bodies[1], passed)
        return [field(chosen, number) for number in range(len(results))]

    def _typed(self, example: Any, result: Any) -> Any:
        """Learn the sizes that only now have a value, and hold the result to PyTorch's type for it."""
        if isinstance(example, list | tuple) and result is not None:
            padded = (*result, *[None] * len(example))
            return [self._typed(*pair) for pair in zip(example, padded)]
        if isinstance(result, Complex):  # a part may be smaller, if it comes from one operand alone
            shape = broadcast_shapes(result.real.shape, result.imag.shape)
            parts = (x if x.shape == shape else expand(x, shape=shape) for x in (result.real, result.imag))
            return Complex(*(self._typed(example, part) for part in parts))
        if isinstance(example, torch.Tensor) and result is not None:
            if (result.dtype, result.rank) != (part_dtype(example.dtype), example.ndim):
                raise UnsupportedError(f"it gives {result}, but PyTorch expects {example}")
            for number, size in zip(example.shape, result.shape):
                self.sizes.bind(number, size)
            self.checks += result.checks  # later sizes rest on them, even if the result itself is unused
            return settle(result)
        self.sizes.bind(example, result)
        return result
