"""Expressions as Python-like text."""

from collections import Counter
from collections.abc import Sequence

from tensmith.base.dtypes import float32
from tensmith.ir.expr.scalar import Const, Expr, Primitive, SizeValue, Temp, operands_first
from tensmith.ir.expr.size import Atom, Size, size_text

# Each operator's symbol and how tightly it binds, as in Python.
_OPERATORS = {
    "lt": ("<", 1),
    "le": ("<=", 1),
    "eq": ("==", 1),
    "ne": ("!=", 1),
    "or": ("|", 2),
    "xor": ("^", 3),
    "and": ("&", 4),
    "shl": ("<<", 5),
    "shr": (">>", 5),
    "add": ("+", 6),
    "sub": ("-", 6),
    "advance": ("+", 6),
    "mul": ("*", 7),
    "div": ("/", 7),
    "rem": ("%", 7),
}
_COMPARISON, _SUM, _NEGATION, _TERM = 1, 6, 8, 9


def type_name(node: Expr) -> str:
    return node.dtype.name if node.lanes == 1 else f"{node.dtype}x{node.lanes}"


class ExpressionPrinter:
    """Gives each temporary and atom a name of its own. Override `other` to print more kinds of expression."""

    def __init__(self) -> None:
        self._names: dict[Expr | Atom, str] = {}
        self._taken: set[str] = set()
        self._repeats: Counter[str] = Counter()

    def name(self, thing: Expr | Atom) -> str:
        if thing not in self._names:
            self._names[thing] = self._fresh(getattr(thing, "name", "t"))
        return self._names[thing]

    def size(self, size: Size) -> str:
        return size_text(size, self.name)

    def other(self, node: Expr) -> str:
        return repr(node)

    def write(self, roots: Sequence[Expr]) -> tuple[list[str], list[str]]:
        """Assignments that name the shared parts, and then the text of each root."""
        order = list(operands_first(roots))
        uses = Counter([*roots, *(operand for node in order for operand in _operands(node))])
        definitions: list[str] = []
        texts: dict[Expr, tuple[str, int]] = {}
        for node in order:
            texts[node] = self._text(node, [texts[operand] for operand in _operands(node)])
            if uses[node] > 1 and _operands(node):
                name = self._fresh("shared")
                definitions.append(f"{name} = {texts[node][0]}")
                texts[node] = name, _TERM
        return definitions, [texts[root][0] for root in roots]

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}_{self._repeats[stem]}"
        self._taken.add(name)
        return name

    def _text(self, node: Expr, operands: list[tuple[str, int]]) -> tuple[str, int]:
        """The text, and how tightly its outermost operator binds."""
        match node:
            case Const():
                number = str(node.dtype.numpy.type(node.value) if node.dtype is float32 else node.value)
                return number, _TERM
            case Temp():
                return self.name(node), _TERM
            case SizeValue():
                return self.size(node.size), _TERM if node.size.atom else _SUM
            case Primitive(name="neg"):
                return "-" + _bracket(operands[0], _TERM), _NEGATION
            case Primitive() if node.name in _OPERATORS:
                symbol, binding = _OPERATORS[node.name]
                left = _bracket(operands[0], binding + (binding == _COMPARISON))
                return f"{left} {symbol} {_bracket(operands[1], binding + 1)}", binding
            case Primitive():
                return _call(node, [text for text, _ in operands]), _TERM
        return self.other(node), _TERM


def _call(node: Primitive, operands: list[str]) -> str:
    if node.name in ("cast", "splat"):
        return f"{type_name(node)}({operands[0]})"
    if node.name in ("bitcast", "iota"):
        operands.append(type_name(node))
    elif node.name == "shuffle":
        operands.append(str(list(node.positions)))
    return f"{node.name}({', '.join(operands)})"


def _bracket(operand: tuple[str, int], needed: int) -> str:
    text, binding = operand
    return text if binding >= needed else f"({text})"


def _operands(node: Expr) -> tuple[Expr, ...]:
    return node.arguments if isinstance(node, Primitive) else ()
