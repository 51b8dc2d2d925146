"""Turns a user's schedule into a program, with a kernel for each stage that is computed whole."""

from collections.abc import Mapping, Sequence
from functools import partial

from tensmith.backends.cpu.isa import isa_of
from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.base.dtypes import DType, int64, uint8
from tensmith.base.target import Target
from tensmith.compiler.fusion.group import Group
from tensmith.compiler.kernels.builder import KernelRequest
from tensmith.compiler.vm.program import Buffer, KernelCall, Program
from tensmith.ir.expr.index import Index, Shape
from tensmith.ir.expr.scalar import Expr, equal, select
from tensmith.ir.expr.size import Check, Size, at_most, minimum
from tensmith.ir.graph.node import Node, Op, escape, origin, place_of
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule import stage as ir
from tensmith.ir.schedule.emitter import Emitter
from tensmith.ir.schedule.lanes import Lanes
from tensmith.ir.schedule.schedule import Loop, Schedule, ScheduleError
from tensmith.runtime.abi import SCRATCHPAD_ALIGNMENT, Context
from tensmith.te.scheduling import Plan, Stage

MOST_UNROLLED_VECTORS = 8  # a vectorised loop this short is unrolled, so that its totals stay in registers
MOST_STACK_BYTES = 2048  # of one tile: as much as the largest register file holds
STACK_BUDGET = 32 * 1024  # of one kernel


def lower(
    plans: Mapping[Stage, Plan],
    inputs: Sequence[Node],
    outputs: Mapping[str, Stage],
    checks: Sequence[Check],
    target: Target,
) -> Program:
    nodes: dict[Stage | Node, Node] = {node: node for node in inputs}
    for stage, plan in plans.items():
        with origin([stage.name]):
            op = Op("stage", lambda *_, formula=plan.formula: formula)
            nodes[stage] = op(*(nodes[operand] for operand in plan.inputs))
    buffers = {node: Buffer("input", str(node.name), node.dtype, node.shape) for node in inputs}
    names = {stage: name for name, stage in outputs.items()}
    calls: list[KernelCall] = []
    all_checks = list(checks)
    for stage, plan in plans.items():
        if plan.home is None and not plan.inlined:
            root, name = nodes[stage], names.get(stage, f"%{len(buffers)}")
            buffers[root] = Buffer("output" if stage in names else "temporary", name, root.dtype, root.shape)
            kernel = _StagedKernel(f"scheduled_{len(calls)}", _members(stage, plans), nodes, target)
            calls.append(kernel.call(buffers))
            all_checks += kernel.checks
    results = tuple(buffers[nodes[stage]] for stage in outputs.values())
    return Program(tuple(buffers[node] for node in inputs), results, tuple(calls), tuple(all_checks))


def _members(root: Stage, plans: Mapping[Stage, Plan]) -> dict[Stage, Plan]:
    """The stages that `root`'s kernel computes, in order."""
    found = {root}
    for stage in reversed(list(plans)):
        if stage in found:
            read = (operand for operand in plans[stage].inputs if isinstance(operand, Stage))
            found.update(operand for operand in read if plans[operand].inlined or plans[operand].home)
    return {stage: plan for stage, plan in plans.items() if stage in found}


def _replay(name: str, plan: Plan, target: Target, shape: Shape) -> Schedule:
    """The stage's loops over a tile of this shape."""
    reduction = ir.main_reduction(plan.formula)
    extents = (*shape, *(reduction.extents if reduction is not None else ()))
    first = tuple(
        Loop.over(extent, loop.name, loop.reduces) for loop, extent in zip(plan.first_loops, extents)
    )
    schedule = Schedule(first, tuple(loop.index for loop in first))
    try:
        for step in plan.steps:
            schedule = step(schedule)
        if plan.vectorized is not None:
            width = isa_of(target).lanes(
                reduction.dtype if reduction is not None else plan.formula.body.dtype
            )
            schedule, extent = schedule.vectorize(width), schedule.loops[-1].extent
            if isinstance(extent, int) and extent <= MOST_UNROLLED_VECTORS * width:
                schedule = schedule.unroll(len(plan.loops) - 1)
        for place, loop in enumerate(plan.loops):
            schedule = schedule.unroll(place) if loop in plan.unrolled else schedule
    except ScheduleError as error:
        raise ScheduleError(f"stage {name!r}: {error}") from None
    return schedule.parallel(len(plan.parallel))


class _StagedKernel(CpuBuilder):
    """The `Surroundings` of a kernel's stages."""

    def __init__(
        self, name: str, plans: Mapping[Stage, Plan], nodes: Mapping[Stage | Node, Node], target: Target
    ) -> None:
        members = [nodes[stage] for stage in plans]
        super().__init__(KernelRequest(name, Group(members[-1], members=set(members)), target))
        self.checks: list[Check] = []
        self._stack_bytes = self._scratchpad_bytes = 0
        made: dict[Stage | Node, ir.Stage | ir.Source] = {}
        stages: dict[Stage, ir.Stage] = {}
        for stage, plan in plans.items():
            if plan.scope == "scratchpad" and plan.home is None:
                raise ScheduleError(
                    f"stage {stage.name!r} is in the scratchpad, which holds only tiles: "
                    f"place it with `compute_at`"
                )
            for operand in plan.inputs:
                made.setdefault(
                    operand, ir.Source(str(operand.name), nodes[operand].dtype, nodes[operand].shape)
                )
            loops = None if plan.inlined else partial(_replay, stage.name, plan, target)
            operands = [made[operand] for operand in plan.inputs]
            made[stage] = stages[stage] = ir.Stage(
                stage.name, plan.formula, operands, loops, scope=plan.scope
            )
        for stage, plan in plans.items():
            if plan.home is not None:
                owner = plan.home.stage
                stages[stage].home = stages[owner], plans[owner].loops.index(plan.home) + 1
        self._stages = list(stages.values())
        self._nodes = {part: nodes[key] for key, part in made.items()}

    def call(self, buffers: Mapping[Node, Buffer]) -> KernelCall:
        root, nodes = self._stages[-1], list(self._nodes.values())
        assert root.loops is not None
        schedule, emitter = root.loops(root.shape), Emitter(self.b, self, self._stages)
        with self.task_loop(schedule.tasks) as task:
            emitter.emit(schedule, task)
        self.checks = list(dict.fromkeys(emitter.checks))
        kernel = self.finish({node: place for place, node in enumerate(nodes)})
        used = (*(nodes[place] for place, _ in kernel.operands), self.group.root)
        return KernelCall(
            name=root.name,
            kernel=kernel.function,
            buffers=tuple(buffers[node] for node in used),
            sizes=kernel.sizes,
            tasks=kernel.tasks * minimum(self.group.root.size, 1),
            scratch_bytes=kernel.scratch_bytes,
            scratchpad_bytes=self._scratchpad_bytes,
            flops=sum(stage.formula.flops for stage in self._stages),
            bytes=sum(node.size * node.dtype.itemsize for node in used),
            nodes=tuple(stage.name for stage in self._stages),
            failures=tuple(escape(place_of(nodes[at])) + text for at, text in kernel.failures),
        )

    def load(self, source: ir.Source, index: Index, lanes: Lanes) -> Expr:
        return self.read(self._nodes[source], index, lanes)

    def store(self, index: Index, value: Expr, lanes: Lanes) -> None:
        self.write(index, value, lanes)

    def allocate(self, dtype: DType, count: Size, scope: ir.Scope = "local") -> Array:
        if scope == "scratchpad":
            return self._in_scratchpad(dtype, count)
        room = min(MOST_STACK_BYTES, STACK_BUDGET - self._stack_bytes)
        if not (isinstance(count, int) and at_most(count * dtype.itemsize, room)):
            return self.scratch(dtype, count)
        self._stack_bytes += count * dtype.itemsize
        return self.b.allocate(dtype, max(count, 1), "tile")

    def _in_scratchpad(self, dtype: DType, count: Size) -> Array:
        """Where there is no scratchpad, the thread's scratch stands in for it."""
        if not isinstance(count, int):
            raise ScheduleError(
                f"a tile in the scratchpad must have a fixed size, but one has {count} elements; "
                f"split the loops, and compute the stage at an outer one"
            )
        start = self._context[Context.SCRATCHPAD]
        there = self.b.array(start, uint8).address(self._scratchpad_bytes)
        size = count * dtype.itemsize
        self._scratchpad_bytes += size + -size % SCRATCHPAD_ALIGNMENT
        absent = equal(self._context.view(int64)[Context.SCRATCHPAD], 0)
        return self.b.array(self.b.let(select(absent, self.scratch(dtype, count).base, there), "tile"), dtype)

    def fail(self, stage: ir.Stage, message: str, value: Expr, limit: Expr) -> None:
        self._fail(self._nodes[stage], message, value, limit)
