"""Algorithms: named ways to run one collective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from tensmith.base.errors import InputError
from tensmith.base.numbers import checked_count
from tensmith.collectives.plan import MAX_WORKERS, Plan
from tensmith.collectives.verifier import Proof, verify


class Algorithm:
    """Made by `dsl.algorithm` or `from_plan`. `workers` is the one count that it serves, or None for any."""

    def __init__(self, name: str, collective: str, write: Callable[[int], Plan], workers: int | None) -> None:
        self.name, self.collective, self.workers = name, collective, workers
        self._write = write
        self._proved: dict[int, tuple[Plan, Proof]] = {}
        if workers is not None:
            self.verify(workers)

    @staticmethod
    def from_plan(plan: Plan) -> Algorithm:
        if not isinstance(plan, Plan):
            raise InputError(f"expected a Plan, as Plan.load gives, not {type(plan).__name__}")
        return Algorithm(plan.name, plan.collective, partial(_fixed, plan), plan.workers)

    def verify(self, workers: int) -> Plan:
        """Write out the plan for `workers`, and prove it right or raise `VerificationError`."""
        return self.proved(workers)[0]

    def proved(self, workers: int) -> tuple[Plan, Proof]:
        workers = checked_count(workers, "workers", 1, MAX_WORKERS)
        if workers not in self._proved:
            if self.workers not in (None, workers):
                raise InputError(f"'{self.name}' is written for {self.workers} workers, not {workers}")
            plan = self._write(workers)
            self._proved[workers] = plan, verify(plan)
        return self._proved[workers]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_proved": {}}

    def __repr__(self) -> str:
        return f"<{self.collective} algorithm '{self.name}'>"


class AlgorithmBuilder(ABC):
    """Makes an algorithm each time that a collection is built."""

    @abstractmethod
    def build(self) -> Algorithm: ...


def _fixed(plan: Plan, workers: int) -> Plan:
    return plan
