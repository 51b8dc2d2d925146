"""The writes in place, in Dynamo's graph, that AOTAutograd would get wrong as it makes them functional."""

import operator
from typing import Any

import torch

from tensmith.dynamo.layouts import fills_storage, is_row_major

_AUGMENTED = {
    getattr(operator, f"i{name}") for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
}
_AUGMENTED |= {
    operator.iand,
    operator.ior,
    operator.ixor,
    operator.ilshift,
    operator.irshift,
    operator.setitem,
}


def unsafe_write(graph: Any) -> str | None:
    """Why the graph must be left to PyTorch, if it must."""
    windows: set[Any] = set()  # views that were taken through an `unfold`
    inputs = [x for node in graph.find_nodes(op="placeholder") if _is_dense(x := _example(node))]
    partial = [x for x in inputs if not fills_storage(x)]
    written: list[Any] = []  # of those
    for node in graph.nodes:
        if not node.op.startswith("call") or not node.args or not isinstance(node.args[0], torch.fx.Node):
            continue
        operand, results = node.args[0], torch.utils._pytree.tree_leaves(_example(node))
        if operand in windows and _writes(node):
            return "it writes through unfold, and all between the windows would be lost"
        if _name(node) == "unfold" or (operand in windows and _share(results, _example(operand))):
            windows.add(node)
        if _writes(node):
            written += [x for x in partial if _share([x], _example(operand))]
        if _name(node) == "as_strided" and _share(results, written):
            return "as_strided reaches around an input that it writes"
    return None


def keep_written_strides(module: Any) -> None:
    """`x.masked_fill_(...)` would take the strides of `x.masked_fill(...)`. A `copy_` keeps those of `x`."""
    graph = module.graph
    for node in [each for each in graph.nodes if each.op == "call_method" and _writes_values(each.target)]:
        if _is_dense(example := _example(node)) and fills_storage(example) and not is_row_major(example):
            with graph.inserting_before(node):
                spare = graph.call_method("clone", node.args[:1])
                written = graph.call_method(node.target, (spare, *node.args[1:]), node.kwargs)
            node.target, node.args, node.kwargs = "copy_", (node.args[0], written), {}
            module.recompile()


def _writes_values(method: str) -> bool:
    """Whether a tensor's method changes its elements, and not its layout."""
    if (
        not method.endswith("_")
        or method in ("copy_", "requires_grad_")
        or not hasattr(torch.ops.aten, method)
    ):
        return False
    packet = getattr(torch.ops.aten, method)
    return not any(torch.Tag.inplace_view in getattr(packet, name).tags for name in packet.overloads())


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _name(node: Any) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _writes(node: Any) -> bool:
    return node.target in _AUGMENTED or _name(node).endswith("_") or bool(node.kwargs.get("inplace"))


def _is_dense(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.layout is torch.strided and not value.is_nested)


def _share(results: list[Any], value: Any) -> bool:
    """A list stands for the views that it holds, such as those of a split."""
    tensors = [x for x in torch.utils._pytree.tree_leaves(value) if _is_dense(x)]
    return any(_is_dense(x) and torch._C._is_alias_of(x, y) for x in results for y in tensors)
