"""Chooses a template for each group, and builds each distinct kernel once."""

import hashlib
import re
from collections.abc import Callable, Hashable, Mapping

from tensmith.backends.cpu.kernels.attention.flash import attention_kernel
from tensmith.backends.cpu.kernels.conv.direct import direct_kernel, is_depthwise, is_direct
from tensmith.backends.cpu.kernels.conv.winograd import ranked_forms, winograd_kernel
from tensmith.backends.cpu.kernels.default import default_kernel
from tensmith.backends.cpu.kernels.gemm.blocking import contraction_kernel
from tensmith.backends.cpu.kernels.overwrite import overwrite_kernel
from tensmith.backends.cpu.kernels.quantised.linear import linear_kernel
from tensmith.backends.cpu.kernels.row_reduction import rows_kernel
from tensmith.base.target import Target
from tensmith.compiler.fusion.group import Group, is_view
from tensmith.compiler.kernels.builder import Kernel, KernelBuilder, Layout, immediate
from tensmith.compiler.kernels.choices import Choices, Tuning
from tensmith.compiler.kernels.renaming import anonymised, renamed
from tensmith.compiler.observer import Observer
from tensmith.ir.expr.size import Atom
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import FRESH_PREFIX
from tensmith.ops.linear import linear

MOST_NAME_PARTS = 4


class KernelLibrary:
    def __init__(
        self,
        target: Target,
        is_weight: Callable[[Node], bool],
        tuning: Tuning | None = None,
        layouts: Mapping[Node, Layout] | None = None,
    ) -> None:
        self._target, self._is_weight, self._tuning = target, is_weight, tuning or {}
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
            builder = KernelBuilder(name, group, self._target, self._is_weight, self._layouts)
            stable_key = _digest((key, group.root.shape))
            form, symbols = anonymised(key)
            if form in self._twins and (stable_key not in self._tuning or stable_key in self._built):
                self._kernels[key] = renamed(*self._twins[form], symbols)
                return self._kernels[key], nodes
            builder.choices = Choices(self._tuning.get(stable_key))
            _emit(builder)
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


def _emit(kernel: KernelBuilder) -> None:
    group, product = kernel.group, kernel.group.product
    if group.root.op is not None and group.root.op.kernel is not None:
        group.root.op.kernel(kernel, node=group.root)
    elif group.in_place:
        overwrite_kernel(kernel)
    elif group.scores is not None:
        attention_kernel(kernel)
    elif product is None:
        (rows_kernel if group.rows else default_kernel)(kernel)
    elif product.op is linear:
        linear_kernel(kernel)
    elif is_direct(product):
        direct_kernel(kernel)
    elif kernel.is_weight(product.inputs[1]) and (
        form := kernel.choices.among("algorithm", ranked_forms(product, kernel.target))
    ):
        winograd_kernel(kernel, form)
    else:
        contraction_kernel(kernel)
