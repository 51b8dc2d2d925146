"""Writes VM instructions. One instruction writes each register, and constants are folded."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from tensmith.compiler.vm.instructions import Opcode
from tensmith.ir.expr.size import Atom, Operation, Size, terms
from tensmith.runtime.abi import HOST_REGISTERS

_OPCODES = {"//": Opcode.DIVIDE, "%": Opcode.REMAINDER, "min": Opcode.MINIMUM, "max": Opcode.MAXIMUM}
_FOLDS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: lambda a, b: a // max(b, 1),
    Opcode.REMAINDER: lambda a, b: a % max(b, 1),
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
}


class Assembler:
    """Methods take and give the numbers of registers. A constant beyond int64 is an `OverflowError`."""

    def __init__(self) -> None:
        self.words: list[int] = []
        self.registers = [0] * HOST_REGISTERS  # their values at entry
        self.symbols: dict[Atom, int] = {}
        self._constants: dict[int, int] = {}
        self._known: set[int] = set()
        self._results: dict[tuple[Opcode, int, int], int] = {}
        self._sizes: dict[Size, int] = {}

    def forget(self) -> None:
        """Rely on no register that was computed so far, since a jump or a call may come between."""
        self.symbols, self._results, self._sizes = {}, {}, {}

    def emit(self, opcode: Opcode, *operands: int) -> int:
        """Write an instruction, and give its position."""
        position = len(self.words)
        self.words += opcode, *operands
        return position

    def load(self, opcode: Opcode, *operands: int) -> int:
        """Write an instruction that fills a new register."""
        register = self.register()
        self.emit(opcode, register, *operands)
        return register

    def register(self, initial: int = 0) -> int:
        self.registers.append(initial)
        return len(self.registers) - 1

    def constant(self, value: int) -> int:
        if value not in self._constants:
            if not -(2**63) <= value < 2**63:
                raise OverflowError(f"{value} does not fit in 64 bits")
            self._constants[value] = self.register(value)
            self._known.add(self._constants[value])
        return self._constants[value]

    def apply(self, opcode: Opcode, a: int, b: int) -> int:
        if a in self._known and b in self._known:
            return self.constant(_FOLDS[opcode](self.registers[a], self.registers[b]))
        key = opcode, a, b
        if key not in self._results:
            self._results[key] = self.load(opcode, a, b)
        return self._results[key]

    def combine(self, opcode: Opcode, registers: Iterable[int], empty: int = 0) -> int:
        """Apply `opcode` across `registers`. If there are none, the result is the number `empty`."""
        operands = list(registers) or [self.constant(empty)]
        return reduce(lambda a, b: self.apply(opcode, a, b), operands)

    def size(self, size: Size) -> int:
        if isinstance(size, int):
            return self.constant(size)
        if size not in self._sizes:
            self._sizes[size] = self.combine(Opcode.ADD, (self._term(*term) for term in terms(size)))
        return self._sizes[size]

    def round_up(self, register: int, multiple: int) -> int:
        raised = self.apply(Opcode.ADD, register, self.constant(multiple - 1))
        units = self.apply(Opcode.DIVIDE, raised, self.constant(multiple))
        return self.apply(Opcode.MULTIPLY, units, self.constant(multiple))

    def call(self, index: int, kernel: int, tasks: int, width: int, pairs: Sequence[tuple[int, int]]) -> None:
        """Call the code at offset `kernel`. Each argument is the sum of a pair of registers."""
        self.words += Opcode.CALL, index, kernel, tasks, width, len(pairs)
        self.words += (register for pair in pairs for register in pair)

    def _term(self, atoms: Sequence[Atom], coefficient: int) -> int:
        scale = [] if coefficient == 1 else [self.constant(coefficient)]
        return self.combine(Opcode.MULTIPLY, [*map(self._atom, atoms), *scale], empty=1)

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Operation):
            return self.apply(_OPCODES[atom.operator], self.size(atom.left), self.size(atom.right))
        assert atom in self.symbols, f"no input has the size {atom}"
        return self.symbols[atom]
