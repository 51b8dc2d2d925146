"""Random size expressions, each with the values that plain integer arithmetic gives it."""

import operator
import random
from dataclasses import dataclass

from tensmith.ir.expr.size import Atom, Operation, Size, atom_of, maximum, minimum, symbol, terms, variable

_ON_INTEGERS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "min": min, "max": max}
_ON_INTEGERS |= {"//": operator.floordiv, "%": operator.mod}
_ON_SIZES = _ON_INTEGERS | {"min": minimum, "max": maximum}


def value_of(size: Size, point: dict[Atom, int]) -> int:
    """Evaluates `size` without simplifying it."""
    total = 0
    for monomial, term in terms(size):
        for atom in monomial:
            if isinstance(atom, Operation):
                term *= _ON_INTEGERS[atom.operator](value_of(atom.left, point), value_of(atom.right, point))
            else:
                term *= point[atom]
        total += term
    return total


@dataclass
class Sample:
    size: Size
    values: list[int]  # at each of the scope's points
    source: str

    def apply(self, name: str, other: "Sample") -> "Sample":
        values = list(map(_ON_INTEGERS[name], self.values, other.values))
        return Sample(
            _ON_SIZES[name](self.size, other.size), values, f"({self.source} {name} {other.source})"
        )


class Scope:
    """Symbols and nested loop variables, with points that favour the ends of their ranges."""

    def __init__(self, seed: int, point_count: int = 24) -> None:
        self.random = rng = random.Random(seed)
        m, n, z = symbol("m"), symbol("n"), symbol("z")  # only z may be zero, so the others can divide
        lane, signed = variable("lane", rng.choice((2, 4, 8))), variable("signed", 5, -7)
        row = variable("row", rng.choice((n, m * n, 12, (n + 3) // 4, minimum(n, 4))))
        low, high = rng.choice(((0, m), (0, 3), (0, row + 1), (row, row + m), (-m, m), (1, z + 2)))
        column, free = variable("column", high, low), variable("free", None, None)
        ranges = {m: (1, 7), n: (1, 20), z: (0, 9), free: (-40, 40)}
        ranges |= {size: (atom_of(size).low, atom_of(size).high) for size in (lane, signed, row, column)}
        self.points: list[dict[Atom, int]] = [{} for _ in range(point_count)]
        for point in self.points:
            for size, bounds in ranges.items():
                first, end = (value_of(bound, point) for bound in bounds)
                point[atom_of(size)] = rng.choice((first, end - 1, rng.randrange(first, end)))
        self.free = atom_of(free)  # has no bounds and is in no divisor, so anything may replace it
        self.leaves = [self.exact(size) for size in ranges]
        self._factors = [self.exact(size) for size in (2, 2, 3, 4, 4, 6, 8, 16, m, n, m, n, 2 * m, m * n)]
        self._divisors = self._factors + [self.exact(size) for size in (z + 1, m + n, 2 * n - 1, lane + 1)]

    def exact(self, size: Size) -> Sample:
        return Sample(size, [value_of(size, point) for point in self.points], f"[{size}]")

    def sample(self, depth: int) -> Sample:
        rng = self.random
        if depth == 0:
            return rng.choice(self.leaves) if rng.random() < 0.8 else self.exact(rng.randint(-9, 9))
        left = self.sample(depth - 1)
        name = rng.choice(("+", "-", "*", "min", "max", "//", "//", "%", "%", "scale", "offset", "offset"))
        if name in ("//", "%"):
            return left.apply(name, self._divisor())
        if name in ("scale", "offset"):
            left = left.apply("*", rng.choice(self._factors))
            return left if name == "scale" else left.apply("+", self.sample(rng.randrange(depth)))
        return left.apply(name, self.sample(rng.randrange(depth)))

    def _divisor(self) -> Sample:
        if self.random.random() < 0.3:
            divisor = self.sample(1)
            if min(divisor.values) > 0 and "free" not in divisor.source:
                return divisor
        return self.exact(-3) if self.random.random() < 0.02 else self.random.choice(self._divisors)
