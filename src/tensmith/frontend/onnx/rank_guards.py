"""Ranks that depend on sizes: assume one answer, and guard it with a check.

    y = If(frames == 1) <Squeeze(x, -1), Identity(x)>    becomes    require frames == 1
                                                                    y = Squeeze(x, -1)

Only the predicate is fixed, so every size stays symbolic. Each predicate has a *claim*, a text that names it
alike in every import. The answer to a claim is given by the caller, or else guessed. A guess that makes a
later node invalid is taken back, latest first, and the nodes are imported again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias, TypeVar

from tensmith.base.assumptions import assumption_text
from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.ir.expr.size import (
    OPERATORS,
    Atom,
    Operation,
    Poly,
    Size,
    Symbol,
    factors,
    fold,
    leaves,
    lift,
    maximum,
    minimum,
    terms,
)
from tensmith.ir.graph.node import escape
from tensmith.ir.graph.types import FRESH_PREFIX
from tensmith.ops.blocks import insist

T = TypeVar("T")
Path: TypeAlias = tuple[tuple[str, bool], ...]  # the claims of the branches around a node, and their answers
Guess: TypeAlias = tuple[Path, str]

_MOST_RETRIES = 64  # of one model, so that a broken one is not imported an exponential number of times
_current: ContextVar[RankGuards] = ContextVar("rank_guards")


class Predicate:
    """A size that is 0 or 1, or None if data decides. `place` is its claim if it has no stable formula."""

    def __init__(self, value: Size | None, place: str) -> None:
        self.value, self.claim, self.negated = value, place, False
        if value is None or not all(_is_stable(atom) for atom in leaves(value)):
            return
        for difference in _differences(value):
            differs = 1 - is_zero(difference)
            if (cases := [_given(value, differs, n) for n in (0, 1)]) in ([0, 1], [1, 0]):
                difference = difference if terms(difference)[0][1] > 0 else -difference
                offset = dict(terms(difference)).get((), 0)
                self.claim, self.negated = f"{difference - offset} == {-offset}", cases == [0, 1]
                return


def is_zero(size: Size) -> Size:
    return 1 - minimum(maximum(size, -size), 1)


def _is_stable(atom: Atom) -> bool:
    return isinstance(atom, Symbol) and not atom.name.startswith(FRESH_PREFIX)


def _differences(value: Size) -> Iterator[Size]:
    """Each `d` for which `value` could follow from `is_zero(d)`, innermost first."""
    for atom in factors(value):
        if isinstance(atom, Operation):
            for side in (atom.left, atom.right):
                if isinstance(side, Poly):
                    yield from _differences(side)
                    yield side


def _given(value: Size, part: Size, number: int) -> Size:
    """`value`, where the atom `part` is `number`."""

    def value_of(atom: Atom) -> Size:
        if lift(atom) == part:
            return number
        if isinstance(atom, Operation):
            return OPERATORS[atom.operator](_given(atom.left, part, number), _given(atom.right, part, number))
        return lift(atom)

    result: Size = fold(value, value_of)
    return result


class RankGuards:
    """The answers for one model. `given` is None unless the caller compiles again when a guard fails."""

    def __init__(self, given: Mapping[str, bool] | None) -> None:
        self.given = given
        self.guesses: dict[Guess, bool] = {}  # in the order that they were made
        self.results: dict[str, str] = {}  # for messages: the first value that each claim decides
        self._reversed: set[Guess] = set()
        self._path: Path = ()
        self._retries = _MOST_RETRIES

    @contextmanager
    def open(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def decide(self, predicate: Predicate, likely: bool, result: str) -> bool:
        """The truth to compile for. The caller must guard it if data decides; sizes are guarded here."""
        if isinstance(predicate.value, int):
            return bool(predicate.value)
        self.results.setdefault(predicate.claim, result)
        truth = self._answer(predicate.claim, likely != predicate.negated) != predicate.negated
        if (value := predicate.value) is not None:
            insist(1, value if truth else 1 - value, escape(self.message(predicate, truth)))
        return truth

    def message(self, predicate: Predicate, truth: bool) -> str:
        advice = ": to compile another case, pin its sizes in `shapes`" if self.given is None else ""
        return assumption_text(predicate.claim, truth != predicate.negated) + advice

    def _answer(self, claim: str, likely: bool) -> bool:
        if claim in (known := {**(self.given or {}), **dict(self._path)}):
            return known[claim]
        for depth in range(len(self._path)):
            if (guess := (self._path[:depth], claim)) in self.guesses:
                return self.guesses[guess]
        return self.guesses.setdefault((self._path, claim), likely)

    @contextmanager
    def inside(self, predicate: Predicate, truth: bool) -> Iterator[None]:
        """Imports a branch, which knows its own condition and keeps its guesses from the other."""
        outer = self._path
        self._path += ((predicate.claim, truth != predicate.negated),)
        try:
            yield
        finally:
            self._path = outer

    def solutions(self, build: Callable[[], T]) -> Iterator[T]:
        """What `build` gives for each set of new guesses that it accepts. If none, its first error."""
        start, first_error, solved = len(self.guesses), None, False
        while True:
            try:
                result = build()
            except (ModelError, UnsupportedError) as error:
                first_error = first_error or error
            else:
                solved = True
                yield result
            if not self._backtrack(start):
                break
        if first_error and not solved:
            try:
                raise first_error
            finally:
                first_error = None  # or it and this frame would form a cycle

    def _backtrack(self, start: int) -> bool:
        while len(self.guesses) > start:
            guess, answer = self.guesses.popitem()
            if guess not in self._reversed and self._retries > 0:
                self._retries -= 1
                self._reversed.add(guess)
                self.guesses[guess] = not answer
                return True
            self._reversed.discard(guess)
        return False


def rank_guards() -> RankGuards:
    return _current.get()
