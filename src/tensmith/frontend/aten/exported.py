"""Reads a `torch.export.ExportedProgram`."""

import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.frontend.aten.importer import require_supported
from tensmith.frontend.aten.pairs import make_interface_real
from tensmith.frontend.aten.support import decompositions
from tensmith.frontend.aten.traced import Traced


def load_program(path: Path) -> Any:
    """What `torch.export.save` wrote. Loading it can run any code that it holds."""
    try:
        with path.open("rb") as file:
            if zipfile.is_zipfile(file):
                file.seek(0)
                return torch.export.load(file)
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror or error}") from error
    except Exception as error:
        raise ModelError(f"PyTorch cannot load an exported program from '{path}': {error!r}") from error
    raise ModelError(f"'{path}' is not an archive that torch.export.save has written")


def as_exported(program: Any) -> Traced:
    """The program as it stands, which may have any of PyTorch's operators."""
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    if changed := [spec for spec in signature.output_specs if spec.kind is not OutputKind.USER_OUTPUT]:
        names = ", ".join(repr(spec.target or spec.kind.name) for spec in changed)
        raise UnsupportedError(
            f"the program changes {names} in place: export it in eval() mode and return new values instead, "
            "or use torch.compile"
        )
    weights = {}
    for spec in signature.input_specs:
        if spec.kind is not InputKind.USER_INPUT:
            if not torch.is_tensor(weight := stored.get(spec.target)):
                raise UnsupportedError(f"the program's input {spec.arg.name!r} is not a tensor")
            weights[spec.arg.name] = weight
    return Traced(
        program.graph_module,
        weights,
        _output_names(program),
        size_names=dict(_size_names(program)),
        ranges=program.range_constraints,
        guards=tuple(getattr(program, "_guards_code", ())),
    )


def decomposed(program: Any) -> Traced:
    """The program in Core ATen, with nothing changed in place."""
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about PyTorch's own code
            core = program.run_decompositions(decompositions())
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot decompose the program into Core ATen: {error}") from error
    require_supported(core.graph_module)  # first, since an operator with an effect also changes the signature
    make_interface_real(core.graph)
    original = as_exported(program)
    return replace(as_exported(core), size_names=original.size_names, guards=original.guards)


def has_only_builtin_operators(program: Any) -> bool:
    """If not, its text does not say what it computes."""
    return all(
        getattr(node.target, "namespace", "aten") in ("aten", "prims", "higher_order")
        for part in program.graph_module.modules()
        if isinstance(part, torch.fx.GraphModule)
        for node in part.graph.nodes
    )


def _output_names(program: Any) -> list[str | None]:
    """The keys of a flat dictionary, or else numbers. A result that is None is left out."""
    results, spec = program.graph.output_node().args[0], program.call_spec.out_spec
    keys = spec.context if isinstance(spec.context, list) else []
    is_flat = len(keys) == len(results) and all(child.is_leaf() for child in spec.children())
    if not (is_flat and all(isinstance(key, str) and key for key in keys)):
        keys = [f"output_{number}" for number in range(len(results))]
    return [None if result is None else key for key, result in zip(keys, results)]


def _size_names(program: Any) -> Iterator[tuple[str, str]]:
    """The names of the user's `Dim`s. A program that was saved and loaded has lost them."""
    for node in program.graph.find_nodes(op="placeholder"):
        for size in getattr(node.meta.get("val"), "shape", ()):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                shapes = size.node.shape_env
                for source in shapes.var_to_sources.get(size.node.expr, ()):
                    if (name := shapes.source_name_to_debug_name.get(source.name, "")).isidentifier():
                        yield str(size), name
