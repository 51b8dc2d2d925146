"""Has the back end build each distinct kernel once, and gives it the key that tuning records know."""

import hashlib
import re
from collections.abc import Callable, Hashable, Mapping

from tensmith.compiler.backend import Backend
from tensmith.compiler.fusion.group import Group, is_depthwise, is_view
from tensmith.compiler.kernels.builder import Kernel, KernelRequest, Layout, immediate
from tensmith.compiler.kernels.choices import Tuning
from tensmith.compiler.kernels.renaming import anonymised, renamed
from tensmith.compiler.observer import Observer
from tensmith.ir.expr.size import Atom
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import FRESH_PREFIX

MOST_NAME_PARTS = 4


class KernelLibrary:
    def __init__(
        self,
        backend: Backend,
        is_weight: Callable[[Node], bool],
        tuning: Tuning | None = None,
        layouts: Mapping[Node, Layout] | None = None,
    ) -> None:
        self._backend, self._is_weight, self._tuning = backend, is_weight, tuning or {}
        self._layouts = layouts or {}
        self._kernels: dict[Hashable, Kernel] = {}
        self._twins: dict[Hashable, tuple[Kernel, list[Atom]]] = {}
        self._built: set[str] = set()

    def kernel_for(self, group: Group, observer: Observer | None = None) -> tuple[Kernel, list[Node]]:
        """The kernel, and the list of nodes that its operands and failures point into."""
        members = group.nodes
        nodes = list(dict.fromkeys(used for node in members for used in (*node.inputs, node)))
        places = {node: place for place, node in enumerate(nodes)}
        stages = tuple(places[node] for node in group.stages)
        key = stages, tuple(self._signature(node, group, places) for node in nodes)
        if key not in self._kernels:
            name = f"{describe(group)}_{len(self._kernels)}"
            stable_key = _digest((key, group.root.shape))
            form, symbols = anonymised(key)
            if form in self._twins and (stable_key not in self._tuning or stable_key in self._built):
                self._kernels[key] = renamed(*self._twins[form], symbols)
                return self._kernels[key], nodes
            backend, tuned = self._backend, self._tuning.get(stable_key)
            request = KernelRequest(name, group, backend.target, self._is_weight, self._layouts, tuned)
            builder = backend.kernel(request)
            if observer is not None:
                observer.offered(name, stable_key, builder.choices.offered)
            self._kernels[key] = builder.finish(places)
            self._built.add(stable_key)
            self._twins.setdefault(form, (self._kernels[key], symbols))
        return self._kernels[key], nodes

    def _signature(self, node: Node, group: Group, places: dict[Node, int]) -> Hashable:
        if node in group.members:
            return (
                node.op,
                tuple(places[operand] for operand in node.inputs),
                tuple(sorted(node.attributes.items())),
            )
        value = node.data.tobytes() if node.data is not None and immediate(node) else None
        layout = (self._layouts[node],) if node in self._layouts else ()
        return node.dtype, node.shape, self._is_weight(node), value, *layout


def _digest(key: Hashable) -> str:
    """What tuning records know a kernel by. The numbers of unnamed sizes depend on earlier compilations."""
    seen: dict[str, str] = {}
    unnamed = re.escape(FRESH_PREFIX) + r"\d+"
    text = re.sub(unnamed, lambda size: seen.setdefault(size[0], f"{FRESH_PREFIX}{len(seen)}"), ascii(key))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def describe(group: Group) -> str:
    """An identifier that says what a group does."""
    working = [node for node in group.nodes if not is_view(node)] or [group.root]
    names = dict.fromkeys("depthwise" if is_depthwise(node) else str(node.op) for node in working)
    return "attention" if group.scores else "_".join(list(names)[:MOST_NAME_PARTS])
