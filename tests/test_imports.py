"""No module imports itself at run time, however indirectly."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import tensmith

ROOT = Path(tensmith.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imports(node):
    """Those inside functions count, and those under `if TYPE_CHECKING` do not."""
    match node:
        case ast.Import(names):
            yield from (each.name for each in names)
        case ast.ImportFrom(module, names, level):
            assert level == 0, "imports are absolute"
            yield from (name if (name := f"{module}.{each.name}") in MODULES else module for each in names)
        case ast.If(ast.Name("TYPE_CHECKING"), _, otherwise):
            for child in otherwise:
                yield from imports(child)
        case ast.expr():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from imports(child)


def test_no_modules_import_each_other():
    graph = {name: set(imports(ast.parse(path.read_bytes()))) for name, path in MODULES.items()}
    assert "tensmith.api.compiling" in graph["tensmith"]
    TopologicalSorter(graph).prepare()  # its error lists the circle
