"""Checks the scoping and the types of a loop IR function, before LLVM crashes or miscompiles on them."""

from collections.abc import Iterable

from tensmith.base.dtypes import DType, boolean, int64, pointer
from tensmith.ir.expr.dots import DOTS
from tensmith.ir.expr.math import FUNCTIONS, ROUNDINGS
from tensmith.ir.expr.printer import type_name
from tensmith.ir.expr.scalar import COMPARISONS, Const, Expr, Primitive, SizeValue, Temp
from tensmith.ir.expr.size import Atom, Size, leaves
from tensmith.ir.loop import nodes
from tensmith.ir.loop.printer import function_lines

# The kinds of type that each operation on operands of one type takes.
_KINDS = {
    **dict.fromkeys((*FUNCTIONS, *ROUNDINGS, "sqrt"), ("float",)),
    **dict.fromkeys(("add", "sub", "mul", "div", "fma", "neg", "abs"), ("float", "int", "uint")),
    **{name: (dot.total.kind,) for name, dot in DOTS.items()},
    **dict.fromkeys(("rem", "shl", "shr"), ("int", "uint")),
    **dict.fromkeys(("and", "or", "xor"), ("int", "uint", "bool")),
    **dict.fromkeys((*COMPARISONS, "min", "max"), ("float", "int", "uint", "bool", "pointer")),
}


class InvalidLoopIR(AssertionError):
    """A bug in the code that built the function, never in a user's model."""


def verify(function: nodes.Function) -> None:
    """Raise `InvalidLoopIR`, quoting the first statement that breaks a rule."""
    verifier = _Verifier(function.returns)
    try:
        verifier.block(function.body, function.parameters, in_loop=False)
        verifier.statement = None
        _require(function.returns is None or _returns(function.body), "it can end without returning a value")
    except InvalidLoopIR as problem:
        lines = list(function_lines(function))
        number = next(k for k, (statement, _) in enumerate(lines) if statement is verifier.statement)
        error = InvalidLoopIR(f"{function.name}, line {number + 1}, `{lines[number][1].strip()}`: {problem}")
        error.add_note("\n".join(line for _, line in lines[max(0, number - 20) : number + 1]))
        raise error from None


class _Verifier:
    def __init__(self, returns: DType | None) -> None:
        self.statement: nodes.Statement | None = None
        self._returns = returns
        # What is defined or already checked here. A dictionary, so that leaving a block can pop its entries.
        self._known: dict[Expr | Atom, None] = {}

    def block(self, block: nodes.Block, given: Iterable[Temp | Atom] = (), *, in_loop: bool) -> None:
        outside = len(self._known)
        for name in given:
            self._define(name)
        for statement in block:
            self.statement = statement
            self._expressions(nodes.operands(statement))
            self._statement(statement, in_loop)
            if (result := getattr(statement, "result", None)) is not None:
                self._define(result)
        while len(self._known) > outside:
            self._known.popitem()

    def _define(self, name: Temp | Atom) -> None:
        # The back end reuses what it has computed from a name, so a second value would be ignored.
        _require(name not in self._known, f"{name} already has a value")
        self._known[name] = None

    def _size(self, size: Size) -> None:
        for atom in sorted(leaves(size)):
            _require(atom in self._known, f"{atom} is not in scope")

    def _expressions(self, pending: list[Expr]) -> None:
        while pending:
            node = pending.pop()
            if node in self._known or isinstance(node, Const):
                continue
            if isinstance(node, SizeValue):
                self._size(node.size)
            elif isinstance(node, Primitive):
                _check_primitive(node)
                pending += node.arguments
            else:
                stranger = f"a {type(node).__name__} is not part of the loop IR"
                raise InvalidLoopIR(f"{node} is not in scope" if isinstance(node, Temp) else stranger)
            self._known[node] = None

    def _statement(self, statement: nodes.Statement, in_loop: bool) -> None:
        match statement:
            case nodes.Let(result, value):
                dtype, lanes = (result.dtype, result.lanes) if isinstance(result, Temp) else (int64, 1)
                _expect("the value", value, dtype, lanes)
            case nodes.Allocate(result, _, count):
                _expect("the result", result, pointer)
                _require(isinstance(count, int) and count >= 0, "the count must be a constant, not negative")
            case nodes.Load(value, address, mask, ordering) | nodes.Store(address, value, mask, ordering):
                _check_access(address, value, mask)
                if ordering is not None:
                    one_way = "acquire" if isinstance(statement, nodes.Load) else "release"
                    _require(ordering in ("monotonic", one_way, "seq_cst"), f"it cannot be {ordering}")
                    _require(value.lanes == 1 and mask is None, "an ordered access is of one unmasked scalar")
            case nodes.Atomic():
                _check_atomic(statement)
            case nodes.Call(_, address) | nodes.Prefetch(address):
                _expect("the address", address, pointer)
                _require(getattr(statement, "level", 1) in (1, 2), "the cache level must be 1 or 2")
            case nodes.For(variable, begin, end, body):
                self._size(begin)
                self._size(end)
                self.block(body, [variable], in_loop=True)
            case nodes.While(body):
                self.block(body, in_loop=True)
            case nodes.Break():
                _require(in_loop, "there is no loop to leave")
            case nodes.If(condition, then, otherwise):
                _expect("the condition", condition, boolean)
                self.block(then, in_loop=in_loop)
                self.block(otherwise, in_loop=in_loop)
            case nodes.Return(None):
                _require(self._returns is None, f"the function returns {self._returns}")
            case nodes.Return(Expr() as value):
                if self._returns is None:
                    raise InvalidLoopIR("the function returns nothing")
                _expect("the result", value, self._returns)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidLoopIR(problem)


def _expect(role: str, node: Expr, dtype: DType, *lanes: int) -> None:
    """`node` must have `dtype`, and one of the lane counts if any are given, or else one lane."""
    if node.dtype is not dtype or node.lanes not in (lanes or (1,)):
        allowed = " or ".join(type_name(Expr(dtype, count)) for count in sorted({*lanes} or {1}))
        raise InvalidLoopIR(f"{role} is {type_name(node)}, but must be {allowed}")


def _check_access(address: Expr, value: Expr, mask: Expr | int | None) -> None:
    _expect("the address", address, pointer, 1, value.lanes)
    if isinstance(mask, Expr):
        _expect("the mask", mask, boolean, value.lanes)
    elif mask is not None:
        _require(isinstance(mask, int) and 0 <= mask <= value.lanes, f"the mask must be 0 to {value.lanes}")


def _check_atomic(atomic: nodes.Atomic) -> None:
    dtype = atomic.result.dtype
    _expect("the address", atomic.address, pointer)
    for value in (atomic.result, atomic.value, atomic.expected):
        if value is not None:
            _expect("an operand", value, dtype)
    _require(dtype.is_integer or (dtype is pointer and atomic.operation != "add"), f"it cannot take {dtype}")
    compares = atomic.operation == "compare_exchange"
    _require(compares == (atomic.expected is not None), "compare_exchange alone takes `expected`, and must")


def _check_primitive(node: Primitive) -> None:
    name, operands = node.name, node.arguments
    role = f"an operand of {name}"
    if name == "select":
        _expect("the condition of select", operands[0], boolean, 1, node.lanes)
        for operand in operands[1:]:
            _expect(role, operand, node.dtype, node.lanes)
    elif name == "advance":
        _expect("the base of an address", operands[0], pointer, 1, node.lanes)
        _expect("the offset of an address", operands[1], int64, 1, node.lanes)
    elif name == "shuffle":
        for operand in operands:
            _expect(role, operand, node.dtype, operands[0].lanes)
        available = sum(operand.lanes for operand in operands)
        _require(len(operands) <= 2, "shuffle takes one vector or two")
        _require(all(0 <= k < available for k in node.positions), f"shuffle has only {available} lanes")
    elif name == "vector":
        for operand in operands:
            _expect(role, operand, node.dtype)
    elif name == "any":
        _expect(role, operands[0], boolean, operands[0].lanes)
    elif name not in ("cast", "bitcast", "splat", "iota"):
        _require(name in _KINDS, f"there is no operation called {name}")
        dtype = operands[0].dtype
        _require(dtype.kind in _KINDS[name] and not dtype.is_half, f"{name} does not take {dtype}")
        for operand in operands:
            _expect(role, operand, dtype, node.lanes)


def _returns(block: nodes.Block) -> bool:
    """Whether control never reaches the end of `block`."""
    return any(
        isinstance(statement, nodes.Return)
        or (isinstance(statement, nodes.If) and _returns(statement.then) and _returns(statement.otherwise))
        or (isinstance(statement, nodes.While) and not nodes.breaks(statement.body))
        for statement in block
    )
