"""What every template builds on: arguments, scratch, errors, and reads that see through fusion."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

from numpy.typing import NDArray

from tensmith.backends.cpu.kernels.subnormals import may_flush_subnormals
from tensmith.base.dtypes import DType, int64, pointer, uint8
from tensmith.base.target import Target
from tensmith.compiler.fusion.group import Group, forward_index, is_view, read_index
from tensmith.compiler.kernels.choices import Choices
from tensmith.ir.expr.index import Index, flatten
from tensmith.ir.expr.scalar import Const, Expr, Temp, equal
from tensmith.ir.expr.size import Size, Symbol, leaves, lift, round_up
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ir.loop.nodes import Function, Let
from tensmith.ir.schedule.lanes import Lanes
from tensmith.ir.schedule.lowering import Lowering
from tensmith.runtime.abi import Context, Failure

CACHE_LINE = 64


class Packing(Hashable, Protocol):
    """A layout that a template wants a weight stored in."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __call__(self, weight: NDArray[Any]) -> NDArray[Any]: ...


class Layout(Packing, Protocol):
    """A packing that any formula can read through."""

    def offset(self, index: Index) -> Size: ...


@dataclass(frozen=True)
class Kernel:
    """Finished code. It names nodes by their place in a list, so equal groups can share it."""

    function: Function
    operands: tuple[tuple[int, Packing | None], ...]
    sizes: tuple[Size, ...]
    tasks: Size
    scratch_bytes: Size
    failures: tuple[tuple[int, str], ...]
    shared_bytes: Size = 0  # of a buffer that comes after the operands, unless this is 0


def immediate(node: Node) -> bool:
    """Whether a constant goes into the code, and not into memory."""
    return node.is_constant and node.size == 1


class KernelBuilder:
    def __init__(
        self,
        name: str,
        group: Group,
        target: Target,
        is_weight: Callable[[Node], bool],
        layouts: Mapping[Node, Layout] | None = None,
    ) -> None:
        self.group, self.target, self.is_weight = group, target, is_weight
        self._layouts = layouts or {}
        self.b = Builder(name)
        self.reduction_width = 1
        self.choices = Choices()
        self._offsets: list[Size] = []
        self._context = self.b.array(self.b.parameter("context", pointer), pointer, invariant=True)
        self._arguments = self.b.parameter("arguments", pointer)
        self._begin, self._end = (self.b.index(self.b.parameter(end, int64), end) for end in ("begin", "end"))
        self._scratch = self.b.array(self._context[Context.SCRATCH], uint8)
        self._scratch_bytes: Size = 0
        self._shared = Array(self.b, Temp("shared", pointer), uint8)
        self._shared_bytes: Size = 0
        self._tasks: Size = 1
        self._addresses: dict[tuple[Node, Packing | None], Temp] = {}
        self._output = Array(self.b, Temp("output", pointer), group.root.dtype)
        self._failures: dict[tuple[Node, str], int] = {}
        self._given: dict[Node, Expr] = {}
        self._memo: dict[tuple[Node, Index, Lanes], tuple[object, Expr]] = {}

    @property
    def output(self) -> Array:
        """The memory of the group's result."""
        return self._output

    @property
    def context(self) -> Array:
        """This thread's `Context` record, for the slots that a kernel may change."""
        return replace(self._context, invariant=False)

    @property
    def in_place(self) -> bool:
        return self.group.in_place

    def lanes_of(self, dtype: DType) -> int:
        return self.target.lanes(dtype)

    @contextmanager
    def task_loop(self, count: Size) -> Iterator[Size]:
        """Loop over this thread's share of `count` tasks."""
        self._tasks = count
        with self.b.loop(self._end, "task", begin=self._begin, within=count) as task:
            yield task

    def scratch(self, dtype: DType, count: Size) -> Array:
        """Memory for this thread alone, aligned to a cache line."""
        array = self._scratch.shifted(self._scratch_bytes).view(dtype)
        self._scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return array

    def shared(self, dtype: DType, count: Size) -> Array:
        """Memory that all tasks of a call see, aligned to a cache line."""
        array = self._shared.shifted(self._shared_bytes).view(dtype)
        self._shared_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return array

    @contextmanager
    def after_all_tasks(self) -> Iterator[None]:
        """All tasks must come here once, or none. The last runs the block, and sees all that they wrote."""
        record = self.b.array(self._context[Context.ERROR], int64)
        with self.b.if_(equal(record.atomic("add", Failure.ARRIVALS, 1, "acq_rel") + 1, self._tasks)):
            record.store(Failure.ARRIVALS, 0, ordering="monotonic")
            yield

    def array(self, node: Node, packing: Packing | None = None) -> Array:
        """The memory of a node outside the group."""
        address = self._addresses.setdefault((node, packing), Temp(f"x{len(self._addresses)}", pointer))
        return Array(self.b, address, node.dtype, invariant=True)

    def locate(self, node: Node, index: Index) -> tuple[Array, Size]:
        """The memory and offset of an element, following any views inside the group."""
        while node in self.group.members:
            assert is_view(node), f"{node.op} has no address"
            node, index = node.inputs[0], read_index(node, node.definition.reads[0], index)
        return self.array(node), flatten(index, node.shape)

    def read(self, node: Node, index: Index, lanes: Lanes) -> Expr:
        """An element of any node: loaded if the node is outside the group, and otherwise computed here."""
        if node in self._given:
            return self._given[node]
        if immediate(node):
            assert node.data is not None
            return Const(node.data.item(), node.dtype)
        scope, value = self._memo.get((node, index, lanes), (None, None))
        if value is None or not self.b.sees(scope):
            if node in self.group.members:
                value = self._compute(node, index, lanes)
            else:
                layout = self._layouts.get(node)
                offset = flatten(index, node.shape) if layout is None else layout.offset(index)
                self._offsets.append(offset)
                value = lanes.load(self.array(node, layout), offset)
            self.remember(node, index, lanes, value)
        return value

    def remember(self, node: Node, index: Index, lanes: Lanes, value: Expr) -> None:
        """For the rest of this block, reads of this one element give `value`."""
        self._memo[node, index, lanes] = self.b.scope, value

    def offsets(self, build: Callable[["KernelBuilder"], object]) -> list[Size]:
        """Every offset and index that `build` uses, found by running it on a kernel that is thrown away."""
        probe = KernelBuilder("probe", self.group, self.target, self.is_weight, self._layouts)
        build(probe)
        return probe._offsets

    @contextmanager
    def given(self, values: Mapping[Node, Expr]) -> Iterator[dict[Node, Expr]]:
        """Inside, reads of these stages give these values, at any index. The mapping can be added to."""
        outer = self._given
        self._given = {**outer, **values}
        yield self._given
        self._given = outer

    def write(self, index: Index, value: Expr, lanes: Lanes) -> None:
        """Store an element of the group's result."""
        offset = flatten(index, self.group.root.shape)
        self._offsets.append(offset)
        lanes.store(self._output, offset, value)

    def finish_product(self, index: Index, value: Expr, lanes: Lanes) -> None:
        """Take an element of the group's product through the epilogue, and store it."""
        assert self.group.product is not None
        indices = {self.group.product: index}
        with self.given({self.group.product: value}) as values:
            for node in self.group.epilogue:
                operand = next(operand for operand in node.inputs if operand in indices)
                moved = forward_index(node, operand, indices[operand])
                assert moved is not None
                indices[node] = moved
                values[node] = values[operand] if is_view(node) else self._compute(node, moved, lanes)
            self.write(indices[self.group.root], values[self.group.root], lanes)

    def finish(self, places: Mapping[Node, int]) -> Kernel:
        """Unpack the arguments ahead of the body, now that it is known which it uses."""
        atoms = [node.definition.atoms for node in self.group.members]
        atoms += [leaves(extent) for node in places for extent in node.shape]
        symbols = sorted(atom for atom in frozenset().union(*atoms) if isinstance(atom, Symbol))
        entry = Builder("entry")
        slots = entry.array(self._arguments, pointer, invariant=True)
        shared = [self._shared.base] * (self._shared_bytes != 0)
        addresses = [*self._addresses.values(), *shared, self._output.base]
        for slot, address in enumerate(addresses):
            assert isinstance(address, Temp)
            entry.emit(Let(address, slots[slot]))
        for slot, atom in enumerate(symbols, len(addresses)):
            entry.bind(lift(atom), slots.view(int64)[slot])
        function, flushes = self.b.finish(), may_flush_subnormals(self.group)
        return Kernel(
            replace(function, body=entry.finish().body + function.body, flushes_subnormals=flushes),
            tuple((places[node], packing) for node, packing in self._addresses),
            tuple(map(lift, symbols)),
            self._tasks,
            self._scratch_bytes,
            tuple((places[node], message) for node, message in self._failures),
            self._shared_bytes,
        )

    def _compute(self, node: Node, index: Index, lanes: Lanes) -> Expr:
        lowering = Lowering(
            self.b,
            lambda slot, at, inner: self.read(node.inputs[slot], at, inner),
            lambda message, value, limit: self._fail(node, message, value, limit),
            self.reduction_width,
            self._offsets.append,
        )
        return lowering.element(node.definition, index, lanes)

    def _fail(self, node: Node, message: str, value: Expr, limit: Expr) -> None:
        code = self._failures.setdefault((node, message), len(self._failures) + 1)
        record = self.b.array(self._context[Context.ERROR], int64)
        with self.b.if_(equal(record.atomic("compare_exchange", Failure.CODE, code, "monotonic", 0), 0)):
            record[Failure.VALUE] = value
            record[Failure.LIMIT] = limit
