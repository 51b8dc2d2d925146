import pytest

from tensmith.base.dtypes import float32, int32
from tensmith.ir.expr.printer import ExpressionPrinter
from tensmith.ir.expr.scalar import Expr, Temp, bitcast, cast, equal, expr, iota, primitive, shuffle
from tensmith.ir.expr.size import symbol, variable

x, y, v = Temp("x", float32), Temp("y", float32), Temp("v", float32, 4)


def expression_text(node):
    """`node` on one line, after the definitions of the parts that it uses twice."""
    definitions, texts = ExpressionPrinter().write([node])
    return "; ".join(definitions + texts)


@pytest.mark.parametrize(
    ("node", "text"),
    [
        (x * 0.1 + y, "x * 0.1 + y"),
        ((x + y) * -(x - (y - 1)), "(x + y) * -(x - (y - 1.0))"),
        ((x < y) & equal(x < 0, y < 0), "(x < y) & ((x < 0.0) == (y < 0.0))"),
        (primitive("exp", v * x), "exp(v * float32x4(x))"),
        (bitcast(v, int32) + iota(4, int32), "bitcast(v, int32x4) + iota(int32x4)"),
        (cast(shuffle([2], v), int32), "int32(shuffle(v, [2]))"),
        (expr(symbol("n") + 1) * 2, "(n + 1) * 2"),
        (x + Temp("x", float32), "x + x_1"),
        (expr(variable("i") // 2 + variable("i")), "(i // 2) + i_1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_expressions_read_like_python(node, text):
    assert expression_text(node) == text


def test_shared_parts_are_printed_once():
    node = x + y
    assert expression_text(node * node) == "shared = x + y; shared * shared"
    for _ in range(2000):
        node = node * node
    assert expression_text(node).count("*") == 2000


def test_other_kinds_of_expression_use_their_repr_or_a_hook():
    class Element(Expr):
        def __repr__(self):
            return "a[i]"

    class Printer(ExpressionPrinter):
        def other(self, node):
            return "element"

    assert expression_text(Element(float32) + x) == "a[i] + x"
    assert Printer().write([Element(float32) + x]) == ([], ["element + x"])
