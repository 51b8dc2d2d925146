"""The slots of one procedure's frame: which are free, which hold sizes, and how values meet types."""

from collections.abc import Collection, Iterable, Iterator

from tensmith.base.errors import UnsupportedError
from tensmith.compiler.vm.instructions import Opcode
from tensmith.compiler.vm.listing import Listing
from tensmith.ir.expr.size import Atom, leaves
from tensmith.ir.graph.node import escape
from tensmith.ir.graph.types import TensorType, TupleType, Type, extents, lone_symbol
from tensmith.runtime.abi import Value


def shared(slot: int) -> int:
    """The source that leaves `slot` as it is."""
    return 2 * slot


def taken(slot: int) -> int:
    """The source that empties `slot`."""
    return 2 * slot + 1


class Frame:
    def __init__(self, listing: Listing, filled: int) -> None:
        self._listing, self._code = listing, listing.code
        self.size = filled
        self._free: list[int] = []
        self._symbols: dict[Atom, int] = {}

    def new_slot(self) -> int:
        if self._free:
            return self._free.pop()
        self.size += 1
        return self.size - 1

    def reuse(self, slots: Iterable[int]) -> None:
        self._free += slots

    def drop(self, slot: int) -> None:
        self._code.emit(Opcode.DROP, slot)
        self._free.append(slot)

    def slot_of(self, symbol: Atom, *, binding: bool = False) -> int:
        if symbol not in self._symbols:
            if not binding:
                raise UnsupportedError(f"nothing gives the size {symbol} a value")
            self._symbols[symbol] = self.size
            self.size += 1
        return self._symbols[symbol]

    def bind(self, symbol: Atom, register: int) -> None:
        self._code.emit(Opcode.STORE_SIZE, register, self.slot_of(symbol, binding=True))
        self._code.symbols[symbol] = register

    def load(self, symbols: Iterable[Atom]) -> None:
        """Put symbols in registers, where the assembler can compute with them."""
        for symbol in sorted(set(symbols).difference(self._code.symbols)):
            self._code.symbols[symbol] = self._code.load(Opcode.LOAD_SIZE, self.slot_of(symbol))

    def match(
        self, values: Iterable[tuple[int, Type, str]], binds: Collection[Atom], check: bool = True
    ) -> None:
        """Bind `binds` from the shapes of the values in some slots, and check all their other sizes."""
        code = self._code
        code.forget()
        tensors = [tensor for value in values for tensor in self._shapes(*value)]
        for type_, registers, _ in tensors:
            for size, register in zip(type_.shape, registers):
                if (symbol := lone_symbol(size)) and symbol in binds and symbol not in code.symbols:
                    self.bind(symbol, register)
        for type_, registers, what in tensors if check else ():
            self._listing.place = what
            for size, register in zip(type_.shape, registers):
                self.load(leaves(size))
                if (wanted := code.size(size)) != register:
                    found = ", ".join("{}" for _ in registers) + "," * (len(registers) == 1)
                    message = f"{escape(what)} has shape ({found}), but must be {escape(repr(type_))}"
                    if not isinstance(size, int):
                        message += f", where {escape(str(size))} = {{}}"
                    index = self._listing.add_check(message, [*registers, wanted])
                    code.emit(Opcode.REQUIRE_EQUAL, register, wanted, index)

    def _shapes(self, slot: int, type_: Type, what: str) -> Iterator[tuple[TensorType, list[int], str]]:
        """Each tensor in a value, with its sizes in registers."""
        code = self._code
        if isinstance(type_, TensorType):
            axes = range(len(type_.shape))
            yield type_, [code.load(Opcode.LOAD_FIELD, slot, Value.ITEMS + axis) for axis in axes], what
        elif isinstance(type_, TupleType):
            for index, field in enumerate(type_.fields):
                if list(extents(field)):
                    inner = self.new_slot()
                    code.emit(Opcode.ITEM, inner, slot, index)
                    yield from self._shapes(inner, field, f"field {index} of {what}")
                    self.drop(inner)
