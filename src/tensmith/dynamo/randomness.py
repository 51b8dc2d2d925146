"""Random numbers come from PyTorch's own kernels, in the program's order, so they are those of eager mode.

A draw that needs only its operand's layout is given a blank one. It can then run before the compiled region
that uses it, and does not cut that region in two.
"""

from typing import Any

import torch

from tensmith.dynamo.nodes import argument, aten, is_random, value_of

_READ_ONLY_LAYOUT = {
    *("rand_like", "randn_like", "randint_like", "random", "uniform", "normal_functional", "bernoulli.p"),
    *("exponential", "cauchy", "log_normal", "geometric"),
}


def without_random(table: dict[Any, Any]) -> dict[Any, Any]:
    """Decomposed, a draw would give other numbers. Layers that only contain a dropout may be."""
    return {op: rule for op, rule in table.items() if not _is_draw(op)}


def blank() -> None:
    """As a node's target: an uninitialised tensor with the node's own type and layout."""


def is_draw(node: Any) -> bool:
    """Checkpointing wraps a draw, to repeat it in the backward graph. Control flow may hold one too."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        held = (
            getattr(node.graph.owning_module, x.target) for x in node.all_input_nodes if x.op == "get_attr"
        )
        inner = (each for part in held if isinstance(part, torch.fx.GraphModule) for each in part.graph.nodes)
        return node.target.name().endswith("rng_state") or any(map(is_draw, inner))
    return node.target in (blank, aten.bernoulli_.float) or is_random(node)


def may_draw(node: Any) -> bool:
    """Others' operators may, and not say so."""
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims")


def drop_unused(graph: Any, keeps_draws: bool) -> None:
    """A draw that nothing reads still moves the generator, and so decides the later ones."""
    graph.eliminate_dead_code(
        lambda node: node.is_impure(impure_random=False) or (keeps_draws and _moves_generator(node))
    )


def detach_draws(graph: Any) -> None:
    for node in [each for each in graph.nodes if is_random(each)]:
        name = node.target.__name__
        with graph.inserting_before(node):
            if node.target is aten.native_dropout.default:
                _split_dropout(graph, node)
            elif {name, name.partition(".")[0]} & _READ_ONLY_LAYOUT:
                operand = value_of(node.args[0])
                node.update_arg(0, _add(graph, operand, blank))
    drop_unused(graph, keeps_draws=True)


def _moves_generator(node: Any) -> bool:
    return is_draw(node) and node.target is not blank


def _split_dropout(graph: Any, node: Any) -> None:
    """Only the mask is PyTorch's to make."""
    (result, example), kept = value_of(node), 1 - argument(node, "p")
    if not 0 < kept < 1:  # eager mode draws nothing, and neither does the whole operator
        return
    mask = _add(graph, example, aten.bernoulli_.float, _add(graph, example, blank), kept)
    masked = _add(graph, result, aten.mul.Tensor, node.args[0], mask)
    results = _add(graph, result, aten.mul.Tensor, masked, 1 / kept), mask
    for item in list(node.users):
        item.replace_all_uses_with(results[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(node)


def _add(graph: Any, value: Any, target: Any, *arguments: Any) -> Any:
    node = graph.call_function(target, arguments)
    node.meta["val"] = value
    return node


def _is_draw(op: Any) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    return not any(each.name in ("dropout", "dropout_p") for each in op._schema.arguments)
