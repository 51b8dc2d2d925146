"""An imported model on one set of inputs, seen as its author named it."""

import difflib
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray
from onnx import NodeProto

from tensmith.api.building import widen_lone_sizes
from tensmith.api.options import Shapes
from tensmith.api.sources import Source, SourceLike
from tensmith.backends import backend_for
from tensmith.base.errors import InputError, UnsupportedError
from tensmith.base.host import host_target
from tensmith.compiler.interpreter.machine import Interpreter
from tensmith.compiler.interpreter.sizes import Sizes, bind_inputs
from tensmith.frontend.onnx.functions import inline_functions
from tensmith.frontend.onnx.importer import import_values
from tensmith.frontend.onnx.ordering import execution_order, node_name
from tensmith.frontend.onnx.subgraphs import reads
from tensmith.ir.graph.graph import Graph, trace
from tensmith.ir.graph.node import Node
from tensmith.lang import Expr, Module
from tensmith.runtime.conversion import convert

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Step:
    """A node of the source model."""

    number: int  # in the order of execution
    name: str
    proto: NodeProto

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.proto.output if name]

    @property
    def inputs(self) -> list[str]:
        """Those that its branches or its body read, too."""
        return reads(self.proto)


class Dissection:
    def __init__(self, source: SourceLike, feeds: Mapping[str, object], shapes: Shapes) -> None:
        if isinstance(source, Expr | Module):
            raise InputError("this takes an ONNX model; to look inside a lang program, use lang.debug")
        self.original = Source(source).read()
        self.file = inline_functions(self.original)
        self.graph, values = import_values(self.file, widen_lone_sizes(self.file, shapes))
        if self.graph.text:
            raise UnsupportedError("this handles only numbers, and the model has strings or maps")
        outline = self.file.outline.graph
        for name, form in self.graph.byte_types.items():
            raise UnsupportedError(f"this does not handle {form}, which is the type of {name!r}")
        if other := [each.name for each in (*outline.input, *outline.output) if each.name not in values]:
            raise UnsupportedError(f"this needs tensors for inputs and outputs, and {other[0]!r} is not one")
        nodes = outline.node
        made = {name for node in nodes for name in node.output}
        given = [name for name in values if name not in made and "\0" not in name]
        self.steps = [
            Step(number, node_name(nodes[position], position), nodes[position])
            for number, position in enumerate(execution_order(nodes, given))
        ]
        self.producers = {name: step for step in self.steps for name in step.outputs}
        # Only the tensors. Sequences and optionals are computed, but never shown.
        self.values = {name: values[name] for name in (*given, *self.producers) if name in values}
        self.computed = [name for name in self.values if name in self.producers]
        self.feeds = _checked_feeds(self.graph.inputs, feeds)
        self._arrays = [self.feeds.get(str(node.name)) for node in self.graph.inputs]
        self.sizes: Sizes = bind_inputs(self.graph, self._arrays)  # all but those that depend on data

    def graph_of(self, names: Iterable[str]) -> Graph:
        """What these tensors need. No operand leads to a node that finds a size, so those are all kept."""
        kept = [node for node in self.graph.nodes if node.is_control]
        return trace(self.graph.inputs, {name: self.values[name] for name in names}, self.graph.checks, kept)

    def require_tensor(self, name: object) -> None:
        if isinstance(name, str) and name in self.values:
            return
        if isinstance(name, str) and name in self.producers:
            raise InputError(f"{name!r} is a sequence or an optional, not a tensor")
        if step := next((step for step in self.steps if step.name == name), None):
            raise InputError(f"{name!r} is a node, not a tensor; it gives {_listed(step.outputs)}")
        close = difflib.get_close_matches(str(name), self.values)
        raise InputError(
            f"the model has no tensor {name!r}" + (f"; did you mean {_listed(close)}?" * bool(close))
        )

    def interpret(self, names: Sequence[str]) -> Generator[tuple[str, Array], None, None]:
        """These tensors as the unoptimised interpreter computes them, each as soon as those before it are."""
        graph = self.graph_of(names)
        last_use = {self.values[name]: place for place, name in enumerate(names)}
        inputs = zip(graph.inputs, self._arrays)
        ready: dict[Node, Any] = {node: node.data if array is None else array for node, array in inputs}
        with Interpreter(backend_for(host_target())) as interpreter:
            steps = interpreter.steps(graph, self._arrays)
            for place, name in enumerate(names):
                wanted = self.values[name]
                while wanted not in ready:
                    node, value = next(steps)
                    if node in last_use:
                        ready[node] = value
                yield name, ready.pop(wanted) if last_use[wanted] == place else ready[wanted]


def plain_name(name: str) -> str:
    """The names of values inside functions hold a NUL, which neither readers nor other tools can take."""
    return name.replace("\0", "#")


def _listed(names: Sequence[object]) -> str:
    return ", ".join(map(repr, names)) or "nothing"


def _checked_feeds(inputs: Sequence[Node], feeds: Mapping[str, object]) -> dict[str, Array]:
    types = {str(node.name): node.dtype for node in inputs}
    needed = [node.name for node in inputs if node.data is None]
    if not isinstance(feeds, Mapping):
        raise InputError(f"feeds must map input names to arrays; the model takes {_listed(needed)}")
    for fault, names in (
        ("missing", [name for name in needed if name not in feeds]),
        ("unknown", [name for name in feeds if name not in types]),
    ):
        if names:
            raise InputError(f"{fault} input {_listed(names)}; the model takes {_listed(needed)}")
    return {name: convert(name, value, types[name]) for name, value in feeds.items()}
