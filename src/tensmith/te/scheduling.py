"""The schedule that a user edits. It keeps each step to the rules, and records it for `ir.schedule`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, NoReturn, TypeAlias, get_args

from tensmith.ir.expr import formula as ir
from tensmith.ir.graph.graph import ancestors
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule import schedule as loops
from tensmith.ir.schedule.schedule import ScheduleError, Tail
from tensmith.ir.schedule.stage import Scope, main_reduction
from tensmith.te.scalars import size_in
from tensmith.te.tensors import Computation, Tensor, nodes_of

Step: TypeAlias = Callable[[loops.Schedule], loops.Schedule]
Level: TypeAlias = Literal["block", "thread"]

_MOST_FACTOR = 1 << 30


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """One loop of a stage. Splitting or fusing it uses it up."""

    stage: Stage
    name: str
    reduces: bool = False

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Plan:
    """All that the steps so far have decided about one stage."""

    formula: ir.Formula
    inputs: tuple[Stage | Node, ...]  # a node is a placeholder
    first_loops: tuple[Loop, ...]
    loops: tuple[Loop, ...]
    steps: tuple[Step, ...] = ()
    parallel: frozenset[Loop] = frozenset()
    blocks: frozenset[Loop] = frozenset()  # the parallel loops that `bind` made so
    threads: frozenset[Loop] = frozenset()
    unrolled: frozenset[Loop] = frozenset()
    vectorized: Loop | None = None
    home: Loop | None = None
    inlined: bool = False
    scope: Scope = "local"

    @property
    def marked(self) -> frozenset[Loop | None]:
        return self.parallel | self.threads | self.unrolled | {self.vectorized}

    def kind_of(self, loop: Loop) -> str:
        kinds = {"block": self.blocks, "parallel": self.parallel, "thread": self.threads}
        kinds |= {"unrolled": self.unrolled, "vectorized": frozenset(filter(None, [self.vectorized]))}
        return next((f"{kind} " for kind, marked in kinds.items() if loop in marked), "")


def _listed(choices: Iterable[object]) -> str:
    return ", ".join(map(str, choices)) or "none"


class Stage:
    """The loops that compute one tensor, and the place where they run."""

    def __init__(self, schedule: Schedule, name: str) -> None:
        self._schedule, self.name = schedule, name

    @property
    def loops(self) -> tuple[Loop, ...]:
        """Outermost first. At the start there is one for each axis, and then for each of the reduction's."""
        return self._plan.loops

    def split(self, loop: Loop, factor: int, tail: Tail = "cut") -> tuple[Loop, Loop]:
        """`for i < n` becomes `for outer < ceil(n / factor): for inner < factor`.

        Where `factor` does not divide `n`, the last block is cut short ("cut"), is moved back to overlap the
        one before it ("shift"), or is an error ("exact").
        """
        place, count = self._unmarked("split", loop), size_in(factor)
        if not isinstance(count, int) or not 1 <= count <= _MOST_FACTOR:
            self._refuse(f"split {loop} by {factor!r}", f"the factor is from 1 to {_MOST_FACTOR}")
        tails = [each for each in get_args(Tail) if each != "shift" or not loop.reduces]
        if tail not in tails:
            why = "an overlap would count terms twice; " * (tail == "shift")
            self._refuse(f"split {loop} with tail={tail!r}", f"{why}choose from {_listed(map(repr, tails))}")
        outer, inner = (Loop(self, f"{loop}.{part}", loop.reduces) for part in ("outer", "inner"))
        self._step(lambda old: old.split(place, count, tail), place, 1, outer, inner)
        return outer, inner

    def fuse(self, outer: Loop, *inner: Loop) -> Loop:
        """`for i < m: for j < n` becomes `for f < m * n`. The loops must be directly inside each other."""
        given = (outer, *inner)
        place = [self._unmarked("fuse", loop) for loop in given][0]  # noqa: RUF015  (checks them all)
        if (
            not inner
            or self.loops[place : place + len(given)] != given
            or len({x.reduces for x in given}) > 1
        ):
            pairs = (f"({a}, {b})" for a, b in zip(self.loops, self.loops[1:]) if a.reduces == b.reduces)
            rule = "fused loops are adjacent, outermost first, and all or none of them reduce"
            self._refuse(f"fuse {_listed(given)}", f"{rule}; the legal pairs are {_listed(pairs)}")
        fused = Loop(self, "*".join(map(str, given)), outer.reduces)
        self._step(lambda old: old.fuse(place, len(given)), place, len(given), fused)
        return fused

    def reorder(self, *order: Loop) -> None:
        """Put these loops in this order, outermost first, in the places that they hold between them."""
        places = [self._place("reorder", loop) for loop in order]
        if len(set(places)) < len(places):
            self._refuse(f"reorder {_listed(order)}", f"name each of {_listed(self.loops)} once at most")
        moved = dict(zip(sorted(places), places))
        sources = [moved.get(place, place) for place in range(len(self.loops))]
        new, plan = [self.loops[place] for place in sources], self._plan
        if plan.vectorized not in (None, *new[-1:]):
            self._refuse(f"reorder {_listed(order)}", f"the vectorized {plan.vectorized} must stay innermost")
        if set(new[: len(plan.parallel)]) != plan.parallel:
            shared = _listed(self.loops[: len(plan.parallel)])
            self._refuse(f"reorder {_listed(order)}", f"the parallel {shared} must stay outermost")
        self._step(lambda old: old.reorder(sources), 0, len(new), *new)

    def vectorize(self, loop: Loop) -> None:
        """Run the innermost loop a vector at a time. The last vector is masked."""
        if self._unmarked("vectorize", loop) != len(self.loops) - 1:
            advice = f"reorder, or choose the innermost loop, {self.loops[-1]}"
            self._refuse(f"vectorize {loop}", f"it has loops inside it; {advice}")
        self._change(replace(self._plan, vectorized=loop))

    def unroll(self, loop: Loop) -> None:
        """Write the loop's body once for each iteration. Their count must be fixed."""
        self._unmarked("unroll", loop)
        self._change(replace(self._plan, unrolled=self._plan.unrolled | {loop}))

    def parallel(self, loop: Loop) -> None:
        """Share the loop among threads. Every loop outside it must be parallel too."""
        self._change(self._with_parallel("parallelize", loop))

    def bind(self, loop: Loop, level: Level) -> None:
        """Give each iteration to one "block" of a GPU, or to one "thread" of each block.

        The loops of blocks are outermost. On a CPU they are parallel, and the loops of threads are plain.
        """
        if level not in get_args(Level):
            self._refuse(f"bind {loop} to {level!r}", f"choose from {_listed(map(repr, get_args(Level)))}")
        if level == "block":
            self._change(replace(self._with_parallel("bind", loop), blocks=self._plan.blocks | {loop}))
            return
        self._unmarked("bind", loop)
        self._require_whole(f"bind {loop}")
        if loop.reduces:
            free = _listed(x for x in self.loops if not x.reduces and x not in self._plan.marked)
            self._refuse(f"bind {loop}", f"threads would share its totals; choose from {free}")
        self._change(replace(self._plan, threads=self._plan.threads | {loop}))

    def compute_at(self, loop: Loop) -> None:
        """Compute, in each iteration of another stage's loop, just the part that the iteration reads."""
        self._require_movable(f"be computed at {loop}")
        if self._plan.parallel:
            self._refuse(f"be computed at {loop}", "it has parallel loops; parallelize its reader's instead")
        if self._plan.threads:
            self._refuse(f"be computed at {loop}", "it has bound loops; bind its reader's instead")
        if not isinstance(loop, Loop):
            self._refuse(
                f"be computed at {loop!r}", f"that is not a loop; {self._schedule._homes_text(self)}"
            )
        self._change(replace(self._plan, home=loop, inlined=False))

    def inline(self) -> None:
        """Compute each element where it is read, and store none."""
        self._require_movable("be inlined")
        self._require_untouched("be inlined")
        self._change(replace(self._plan, loops=(), home=None, inlined=True))

    def __repr__(self) -> str:
        return self.name

    @property
    def _plan(self) -> Plan:
        return self._schedule._plans[self]

    def _refuse(self, action: str, reason: str) -> NoReturn:
        raise ScheduleError(f"stage {self.name!r} cannot {action}: {reason}")

    def _place(self, action: str, loop: Loop) -> int:
        if loop not in [each for each in self.loops if isinstance(loop, Loop)]:
            owned = isinstance(loop, Loop) and loop.stage is self
            why = "it has been split or fused" if owned and self.loops else "that is not one of its loops"
            self._refuse(f"{action} {loop!r}", f"{why}; choose from stage.loops: {_listed(self.loops)}")
        return self.loops.index(loop)

    def _unmarked(self, action: str, loop: Loop) -> int:
        place, marked = self._place(action, loop), self._plan.marked
        if loop in marked:
            free = _listed(each for each in self.loops if each not in marked)
            kind = "bound" if loop in self._plan.blocks | self._plan.threads else ""
            kind = kind or "parallel, unrolled or vectorized"
            self._refuse(f"{action} {loop}", f"it is already {kind}; choose from {free}")
        return place

    def _with_parallel(self, action: str, loop: Loop) -> Plan:
        place, plan = self._unmarked(action, loop), self._plan
        self._require_whole(f"{action} {loop}")
        if loop.reduces or place != len(plan.parallel):
            following = self.loops[len(plan.parallel)]
            why = "threads would share its totals" if loop.reduces else "a serial loop is outside it"
            is_free = not following.reduces and following not in plan.threads
            choice = f"choose {following}" if is_free else "reorder an output loop outward"
            self._refuse(f"{action} {loop}", f"{why}; {choice}")
        return replace(plan, parallel=plan.parallel | {loop})

    def _require_whole(self, action: str) -> None:
        if (home := self._plan.home) is not None:
            self._refuse(action, f"it runs inside {home.stage}; choose a loop of that")

    def _require_movable(self, action: str) -> None:
        plans, outputs = self._schedule._plans, self._schedule._outputs
        if self in outputs:
            self._refuse(
                action, f"it is an output; choose from {_listed(x for x in plans if x not in outputs)}"
            )
        if self._plan.inlined:
            self._refuse(action, "it is already inlined")

    def _require_untouched(self, action: str) -> None:
        if self._plan.steps or self._plan.marked != {None} or self._plan.inlined:
            self._refuse(action, "its loops have been scheduled; take this step first")

    def _step(self, step: Step, place: int, count: int, *new: Loop) -> None:
        order = (*self.loops[:place], *new, *self.loops[place + count :])
        self._change(replace(self._plan, loops=order, steps=(*self._plan.steps, step)))

    def _change(self, plan: Plan) -> None:
        with self._schedule._editing() as plans:
            plans[self] = plan


class Schedule:
    """How to compute some tensors. At the start each is computed whole, by plain loops on one thread."""

    def __init__(self, outputs: Tensor | Sequence[Tensor]) -> None:
        nodes = nodes_of(outputs, "the outputs")
        self._single = isinstance(outputs, Tensor)
        self._plans: dict[Stage, Plan] = {}  # each comes after those that it reads
        self._stages: dict[Node, Stage] = {}
        for node in ancestors(nodes):
            if isinstance(node.op, Computation):
                stage = self._stages[node] = Stage(self, node.op.label)
                inputs = tuple(self._stages.get(operand, operand) for operand in node.inputs)
                self._plans[stage] = _first_plan(stage, node.definition, inputs, node.op.loop_names)
        if not nodes or not all(node in self._stages for node in nodes):
            raise ScheduleError(f"the outputs must be results of te.compute, not {outputs!r}")
        self._outputs = [self._stages[node] for node in nodes]

    def __getitem__(self, tensor: Tensor | Stage) -> Stage:
        """The stage that computes `tensor`."""
        stage = self._stages.get(tensor._node) if isinstance(tensor, Tensor) else tensor
        if not isinstance(stage, Stage) or stage not in self._plans:
            raise ScheduleError(
                f"the schedule does not compute {tensor!r}; choose from {_listed(self._plans)}"
            )
        return stage

    def cache_read(self, tensor: Tensor | Stage, reader: Tensor | Stage, scope: Scope = "local") -> Stage:
        """A new stage that copies `tensor`, and that `reader` reads instead. Place it with `compute_at`."""
        stage = self[reader]
        plan, placed = stage._plan, isinstance(tensor, Tensor) and tensor._node.is_input
        source = tensor._node if placed and isinstance(tensor, Tensor) else self[tensor]
        if source not in plan.inputs:
            read = _listed(each.name for each in plan.inputs)
            stage._refuse(f"cache {source.name!r}", f"it does not read that; choose from {read}")
        cache = self._cache(str(source.name), scope)
        copy = _copy_plan(cache, source, [f"axis{axis}" for axis in range(len(_type_of(source).shape))])
        with self._editing() as plans:
            plans[stage] = replace(plan, inputs=tuple(cache if x is source else x for x in plan.inputs))
            _insert(plans, cache, replace(copy, scope=scope), before=stage)
        return cache

    def cache_write(self, tensor: Tensor | Stage, scope: Scope = "local") -> Stage:
        """A new stage that does the work of `tensor`, whose own stage then copies from it."""
        stage = self[tensor]
        stage._require_untouched("be given a write cache")
        plan, cache = stage._plan, self._cache(stage.name, scope)
        names = [loop.name for loop in plan.loops]
        work = replace(_first_plan(cache, plan.formula, plan.inputs, names), scope=scope)
        with self._editing() as plans:
            _insert(plans, cache, work, before=stage)
            copy = _copy_plan(stage, cache, names[: len(plan.formula.shape)])
            kept = plan.loops[: len(copy.loops)]  # the user may already hold these
            plans[stage] = replace(
                plan, formula=copy.formula, inputs=copy.inputs, first_loops=kept, loops=kept
            )
        return cache

    def __str__(self) -> str:
        """The loops, nested as they will run."""
        roots = (stage for stage, plan in self._plans.items() if plan.home is None and not plan.inlined)
        return "\n".join(line for stage in roots for line in self._lines(stage, ""))

    def _lines(self, stage: Stage, indent: str) -> Iterator[str]:
        plan = self._plans[stage]
        for loop in plan.loops:
            yield f"{indent}{plan.kind_of(loop)}for {loop}:"
            indent += "  "
            for guest in (other for other, its in self._plans.items() if its.home is loop):
                yield from self._lines(guest, indent)
        yield f"{indent}compute {stage}"

    def _cache(self, name: str, scope: Scope) -> Stage:
        if scope not in get_args(Scope):
            raise ScheduleError(
                f"there is no scope {scope!r}; choose from {_listed(map(repr, get_args(Scope)))}"
            )
        return Stage(self, f"{name}.{scope}")

    @contextmanager
    def _editing(self) -> Iterator[dict[Stage, Plan]]:
        """A step that leaves any stage in an illegal place is undone."""
        before, self._plans = self._plans, dict(self._plans)
        try:
            yield self._plans
            for stage, plan in reversed(self._plans.items()):
                if plan.home is not None and (fault := self._fault(stage, plan.home)):
                    where = f"{plan.home.stage}'s {plan.home}"
                    stage._refuse(f"be computed at {where}", f"{fault}; {self._homes_text(stage)}")
        except BaseException:
            self._plans = before
            raise

    def _homes_text(self, stage: Stage) -> str:
        every = (loop for plan in self._plans.values() for loop in plan.loops)
        legal = (f"{loop.stage}'s {loop}" for loop in every if not self._fault(stage, loop))
        return f"the legal loops are {_listed(legal)}"

    def _fault(self, stage: Stage, loop: Loop) -> str | None:
        """Why `stage` cannot be computed at `loop`, if it cannot."""
        plan = self._plans.get(loop.stage)
        if plan is None or loop not in plan.loops:
            return "that loop would no longer be in the schedule"
        depth = plan.loops.index(loop) + 1
        if loop is plan.vectorized or depth < len(plan.parallel):
            return "that loop is vectorized, or has a parallel loop inside it"
        if self._plans[stage].scope == "shared" and (plan.home or plan.threads & {*plan.loops[:depth]}):
            return "a block's threads fill a shared tile together, so it must be outside their loops"
        readers = [x for x, its in self._plans.items() if not its.inlined and stage in self._read(its.inputs)]
        for reader in readers:
            if reader is not loop.stage and not self._runs_inside(reader, loop):
                return f"{reader} reads it outside that loop"
        if any(each.reduces for each in plan.loops[:depth]):
            after = ir.walk(plan.formula.body, without=main_reduction(plan.formula))
            if stage in self._read(plan.inputs[part.slot] for part in after if isinstance(part, ir.Read)):
                return f"{loop.stage} also reads it after its reduction"
        return None if readers else "nothing reads it"

    def _read(self, inputs: Iterable[Stage | Node]) -> set[Stage]:
        """The stages among `inputs`, and those that inlined ones read."""
        found, pending = set(), list(inputs)
        while pending:
            if isinstance(stage := pending.pop(), Stage) and stage not in found:
                found.add(stage)
                pending += self._plans[stage].inputs if self._plans[stage].inlined else ()
        return found

    def _runs_inside(self, stage: Stage, loop: Loop) -> bool:
        order, home = self._plans[loop.stage].loops, self._plans[stage].home
        for _ in self._plans:  # bounded, since the step being checked may have made a cycle
            if home is not None and home.stage is not loop.stage and home.stage in self._plans:
                home = self._plans[home.stage].home
        return home in order[order.index(loop) :]


def _first_plan(
    stage: Stage, formula: ir.Formula, inputs: tuple[Stage | Node, ...], names: Sequence[str]
) -> Plan:
    first = tuple(Loop(stage, name, place >= len(formula.shape)) for place, name in enumerate(names))
    return Plan(formula, inputs, first, first)


def _type_of(source: Stage | Node) -> ir.Tensor:
    if isinstance(source, Node):
        return ir.Tensor(0, source.dtype, source.shape)
    return ir.Tensor(0, source._plan.formula.body.dtype, source._plan.formula.shape)


def _copy_plan(stage: Stage, source: Stage | Node, names: Sequence[str]) -> Plan:
    operand = _type_of(source)
    return _first_plan(
        stage, ir.compute(operand.dtype, operand.shape, lambda *i: operand[i]), (source,), names
    )


def _insert(plans: dict[Stage, Plan], stage: Stage, plan: Plan, before: Stage) -> None:
    later = list(plans)[list(plans).index(before) :]
    plans[stage] = plan
    for moved in later:
        plans[moved] = plans.pop(moved)
