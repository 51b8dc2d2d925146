"""The writes in place, in Dynamo's graph, that AOTAutograd would get wrong as it makes them functional."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._pytree import tree_leaves

from tensmith.dynamo.layouts import fills_storage, is_row_major

_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_ASSIGNMENTS = {"setitem", *(f"i{name}" for name in _ARITHMETIC)}  # as `operator` names them


def unsafe_write(graph: Any) -> str | None:
    """Why the graph must be left to PyTorch, if it must."""
    windows: set[Any] = set()  # views that were taken through an `unfold` or a broadcast
    inputs = [x for node in graph.find_nodes(op="placeholder") if _is_dense(x := _example(node))]
    partial = [x for x in inputs if not fills_storage(x)]
    written: list[Any] = []  # of those
    for node in graph.nodes:
        if not node.op.startswith("call"):
            continue
        targets, results = _written_by(node), tree_leaves(_example(node))
        if not windows.isdisjoint(targets):
            return "it writes through unfold or expand, whose base would get the wrong values"
        bases = [x for x in node.all_input_nodes if _share(results, _example(x))]
        if bases and (_name(node) == "unfold" or _broadcasts(node) or not windows.isdisjoint(bases)):
            windows.add(node)
        written += [x for x in partial if _share([x], [*map(_example, targets)])]
        if _name(node) == "as_strided" and _share(results, written):
            return "as_strided reaches around an input that it writes"
    return None


def keep_written_strides(module: Any) -> None:
    """`x.masked_fill_(...)` would take the strides of `x.masked_fill(...)`. A `copy_` keeps those of `x`."""
    graph = module.graph
    methods = (each for each in graph.nodes if each.op == "call_method" and each.target != "copy_")
    for node in [each for each in methods if _writes_values(each.target)]:
        if _is_dense(example := _example(node)) and fills_storage(example) and not is_row_major(example):
            with graph.inserting_before(node):
                spare = graph.call_method("clone", node.args[:1])
                written = graph.call_method(node.target, (spare, *node.args[1:]), node.kwargs)
            node.target, node.args, node.kwargs = "copy_", (node.args[0], written), {}
            module.recompile()


def _writes_values(name: str) -> bool:
    """Whether an operator changes its first operand's elements, and not its layout. `__and__` does not."""
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") and name != "requires_grad_" else None
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return False
    overloads = [getattr(packet, each) for each in packet.overloads()]
    return any(x._schema.is_mutable and torch.Tag.inplace_view not in x.tags for x in overloads)


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _written_by(node: Any) -> list[Any]:
    name = _name(node)
    is_in_place = name.strip("_") in _ASSIGNMENTS or _writes_values(name) or node.kwargs.get("inplace")
    targets = tree_leaves((node.args[:1] if is_in_place else (), node.kwargs.get("out")))
    return [x for x in targets if isinstance(x, torch.fx.Node)]


def _broadcasts(node: Any) -> bool:
    """Whether its result has an axis along which one element repeats."""
    return any(
        statically_known_true(stride == 0) and not statically_known_true(size <= 1)
        for x in filter(_is_dense, tree_leaves(_example(node)))
        for size, stride in zip(x.shape, x.stride())
    )


def _is_dense(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.layout is torch.strided and not value.is_nested)


def _share(results: list[Any], value: Any) -> bool:
    """A list stands for the views that it holds, such as those of a split."""
    tensors = [x for x in tree_leaves(value) if _is_dense(x)]
    return any(_is_dense(x) and torch._C._is_alias_of(x, y) for x in results for y in tensors)
