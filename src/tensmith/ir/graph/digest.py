"""Identifies what nodes compute by their formulas, for operators that the compiler's source lacks."""

import hashlib
from collections.abc import Iterator, Sequence

from tensmith.ir.expr.formula import Formula
from tensmith.ir.expr.scalar import Expr
from tensmith.ir.expr.size import Atom, Check, Poly, Variable, size_text
from tensmith.ir.graph.node import Node

MOST_HASHED = 4096  # elements; folding a user's operator gives no larger constant


def digest_nodes(nodes: Sequence[Node], checks: Sequence[Check] = ()) -> str:
    """The hash of nodes in execution order. It covers their types and checks, but not large weights."""
    places, digest = {node: place for place, node in enumerate(nodes)}, hashlib.sha256(ascii(checks).encode())
    for node in nodes:
        inputs = [places.get(operand, repr(operand)) for operand in node.inputs]
        lines = () if node.formula is None else _lines(node.formula)
        small = node.data.tobytes() if node.data is not None and node.data.size <= MOST_HASHED else None
        digest.update(ascii((node.op, node.attributes, node, inputs, node.checks, small, *lines)).encode())
        for body in node.bodies.values():
            digest.update(digest_nodes((*body.inputs, *body.nodes, *body.outputs.values())).encode())
    return digest.hexdigest()


def _lines(formula: Formula) -> Iterator[object]:
    parts = {part: number for number, part in enumerate(formula.parts)}
    variables: dict[Atom, int] = {}

    def name_of(atom: Atom) -> str:
        if not isinstance(atom, Variable):
            return repr(repr(atom))
        return f"#{variables.setdefault(atom, len(variables))}={plain(atom.source)}"

    def plain(field: object) -> object:
        if isinstance(field, tuple):
            return tuple(map(plain, field))
        if isinstance(field, Poly):
            return size_text(field, name_of)
        return f"%{parts[field]}" if isinstance(field, Expr) else field

    yield plain((formula.shape, formula.axes))
    for part in parts:
        yield type(part).__name__, part.dtype, *(plain(getattr(part, name)) for name in part.__slots__)
