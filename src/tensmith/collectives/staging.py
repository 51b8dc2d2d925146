"""Where the chunks of a plan live when the caller's arrays are not in shared memory."""

from dataclasses import dataclass

from tensmith.collectives.plan import Chunk, Move, Plan


@dataclass(frozen=True)
class Staging:
    """Only the chunks that another rank touches are staged, in slots beside the plan's own scratch."""

    slots: dict[Chunk, int]
    count: int  # the most slots that any rank has

    @staticmethod
    def of(plan: Plan) -> "Staging":
        touched = {
            chunk
            for rank, steps in enumerate(plan.steps)
            for step in steps
            if isinstance(step, Move)
            for chunk in (step.target, *step.sources)
            if chunk.rank != rank or chunk.buffer == "scratch"
        }
        slots, counts = {}, [0] * plan.workers
        for chunk in sorted(touched):
            slots[chunk] = counts[chunk.rank]
            counts[chunk.rank] += 1
        return Staging(slots, max(counts))

    def chunks(self, rank: int, buffer: str) -> list[Chunk]:
        return [chunk for chunk in self.slots if chunk[:2] == (rank, buffer)]
