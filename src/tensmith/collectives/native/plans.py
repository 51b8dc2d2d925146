"""Compiles one rank's steps into a function that runs one round, for any size, type and root."""

from collections import Counter

from tensmith.base.dtypes import int64, pointer
from tensmith.collectives import layout
from tensmith.collectives.kinds import KINDS
from tensmith.collectives.native.view import View, record
from tensmith.collectives.plan import Chunk, Move, Plan, Signal, Step, Wait
from tensmith.collectives.staging import Staging
from tensmith.collectives.verifier import Event, Proof
from tensmith.ir.expr.scalar import Expr, advance, equal, expr, larger, select, smaller
from tensmith.ir.loop.builder import Builder
from tensmith.ir.loop.nodes import Function


def plan_function(plan: Plan, proof: Proof, rank: int) -> Function:
    """`rank` counts from the root."""
    return _Round(plan, proof, rank).function()


class _Round:
    def __init__(self, plan: Plan, proof: Proof, rank: int) -> None:
        self.plan, self.proof, self.rank, self.staging = plan, proof, rank, Staging.of(plan)
        self.b = b = Builder("plan", returns=int64)
        self.call = record(b, "call")
        self.own = {"input": b.parameter("send", pointer), "output": b.parameter("receive", pointer)}
        self.offset, self.length = b.parameter("offset", int64), b.parameter("length", int64)
        self.view = View.of_call(self.call)
        self.state = state = self.view.state
        unit = plan.chunks * layout.CHUNK_ALIGNMENT
        self.chunk_bytes = b.let((self.length + (unit - 1)) / unit * layout.CHUNK_ALIGNMENT, "chunk_bytes")
        self.half = b.let((state[layout.State.ROUND] & 1) * state[layout.State.SCRATCH_HALF], "half")
        self.root = self.call[layout.CallRecord.ROOT] if KINDS[plan.collective].root_has else expr(0)
        self.block_bytes = self.call[layout.CallRecord.BYTES]
        self.sources = b.allocate(pointer, plan.workers, "sources")
        self.counts: Counter[Step] = Counter()

    def function(self) -> Function:
        steps = self.plan.steps[self.rank]
        meeting = next((index for index, step in enumerate(steps) if self._needs_peers(step)), len(steps))
        self._stage("input", layout.State.INPUT)
        self.view.call(layout.Routine.ANNOUNCE, self.call.base)
        for index in range(meeting):
            self._step(index, steps[index])
        self.view.attempt(layout.Routine.MEET, self.call.base)
        for index in range(meeting, len(steps)):
            self._step(index, steps[index])
        self._stage("output", layout.State.OUTPUT)
        self.b.return_(layout.Status.DONE)
        return self.b.finish()

    def _needs_peers(self, step: Step) -> bool:
        """Anything else touches only scratch and this rank's input, and is harmless in a mismatched call."""
        if not isinstance(step, Move):
            return isinstance(step, Wait)
        foreign = any(chunk.rank != self.rank and chunk.buffer != "scratch" for chunk in step.sources)
        return foreign or step.target.buffer == "output"

    def _stage(self, buffer: str, place: layout.State) -> None:
        with self.b.if_(equal(self.state[place], layout.STAGED)):
            for chunk in self.staging.chunks(self.rank, buffer):
                ends = self._slot(chunk), advance(self.own[buffer], self._distance(chunk))
                target, source = ends if buffer == "input" else ends[::-1]
                self.view.copy(target, source, self._bytes(chunk.position % self.plan.chunks))

    def _step(self, index: int, step: Step) -> None:
        if isinstance(step, Move):
            self._move(Event(self.rank, index), step)
            return
        self.counts[step] += 1
        if isinstance(step, Signal):
            self.view.call(layout.Routine.SIGNAL, self.state.base, self._actual(step.peer), self.counts[step])
        else:
            self.view.attempt(
                layout.Routine.WAIT, self.state.base, self._actual(step.peer), self.counts[step]
            )

    def _move(self, event: Event, move: Move) -> None:
        target, size = self._address(move.target), self._bytes(self.proof.parts[event])
        sources = [self._address(source) for source in move.sources]
        if len(sources) == 1:
            with self.b.if_(~equal(target, sources[0])):  # they are the same in a call made in place
                self.view.copy(target, sources[0], size)
            return
        for position, source in enumerate(sources):
            self.sources[position] = source
        divisor = self.plan.workers if event in self.proof.completing else 1
        kernel = self.call.view(pointer)[layout.CallRecord.KERNEL]
        self.b.call(kernel, (target, self.sources.base, len(sources), size, divisor))

    def _address(self, chunk: Chunk) -> Expr:
        if chunk.buffer == "scratch":
            return self._slot(chunk)
        if chunk.rank == self.rank and (chunk.buffer == "input" or chunk not in self.staging.slots):
            return advance(self.own[chunk.buffer], self._distance(chunk))
        header = self.view.header(self._actual(chunk.rank))
        place = header[layout.RoundHeader.INPUT if chunk.buffer == "input" else layout.RoundHeader.OUTPUT]
        shared = advance(self.view.host.base, place + self._distance(chunk))
        return select(equal(place, layout.STAGED), self._slot(chunk), shared)

    def _slot(self, chunk: Chunk) -> Expr:
        scratch = self.view.member(self._actual(chunk.rank)).view(pointer)[layout.Member.SCRATCH]
        return advance(scratch, self.half + self.chunk_bytes * self.staging.slots[chunk])

    def _distance(self, chunk: Chunk) -> Expr:
        """From the start of the caller's buffer."""
        block, part = divmod(chunk.position, self.plan.chunks)
        within = self.offset + self.chunk_bytes * part
        if getattr(KINDS[self.plan.collective], chunk.buffer) == "one":
            return within
        return self._actual(block) * self.block_bytes + within

    def _bytes(self, part: int) -> Expr:
        return smaller(larger(self.length - self.chunk_bytes * part, 0), self.chunk_bytes)

    def _actual(self, rank: int) -> Expr:
        turned = self.root + rank
        return select(turned < self.plan.workers, turned, turned - self.plan.workers)
