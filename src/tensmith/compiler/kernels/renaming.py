"""Lets groups that differ only in the names of their symbolic sizes share a kernel."""

from collections.abc import Hashable, Sequence
from dataclasses import fields, replace
from typing import Any

from tensmith.compiler.kernels.builder import Kernel
from tensmith.ir.expr.size import Atom, Poly, Size, leaves, lift, substitute, symbol


def anonymised(key: Hashable) -> tuple[Hashable, list[Atom]]:
    """`key` with its symbols numbered in order of appearance, and those symbols."""
    numbered: dict[Atom, Size] = {}

    def visit(part: Hashable) -> Hashable:
        if isinstance(part, Poly):
            for atom in sorted(leaves(part)):
                numbered.setdefault(atom, symbol(f"#{len(numbered)}"))
            return substitute(part, numbered)
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        kind: Any = type(part)
        if hasattr(kind, "__dataclass_fields__") and kind.__eq__ is not object.__eq__:
            return kind, *(visit(getattr(part, field.name)) for field in fields(kind))
        return part

    return visit(key), list(numbered)


def renamed(kernel: Kernel, old: Sequence[Atom], new: Sequence[Atom]) -> Kernel:
    """The same code, called with other symbols."""
    names: dict[Atom, Size] = dict(zip(old, map(lift, new), strict=True))
    return replace(
        kernel,
        sizes=tuple(substitute(size, names) for size in kernel.sizes),
        tasks=substitute(kernel.tasks, names),
        scratch_bytes=substitute(kernel.scratch_bytes, names),
        shared_bytes=substitute(kernel.shared_bytes, names),
    )
