"""Splits a joint graph into forward and backward ones, whose gradients are those of eager mode."""

from typing import Any

import torch
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._prims.rng_prims import run_and_save_rng_state
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

from tensmith.dynamo.nodes import aten, base_of, is_item, is_mutation, value_of
from tensmith.dynamo.randomness import drop_unused, is_draw, may_draw


def backward_autocast() -> Any:
    """Programs call `backward` outside autocast. PyTorch's default would round what they keep in float32."""
    return "off" if config.backward_pass_autocast == "same_as_forward" else config.backward_pass_autocast


def forward_and_backward(joint: Any, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[Any, Any]:
    _keep_copies(joint.graph)
    # PyTorch's CSE knows only some of the random operators, and would make two `randn_like` into one.
    draws = any(is_draw(node) or may_draw(node) for node in joint.graph.nodes)
    with config.patch(cse=config.cse and not draws):
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **options
        )
    _type_repeated_draws(forward.graph, backward.graph)
    drop_unused(backward.graph, keeps_draws=False)  # it has copies of the forward graph's
    _save_before_writing(forward.graph, backward.graph, num_fwd_outputs)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _keep_copies(joint: Any) -> None:
    """A program clones an input so that it may change before `backward`, when it is too late to clone."""
    for node in joint.find_nodes(op="call_function", target=aten.clone.default):
        if base_of(node.args[0]).op == "placeholder" and node.meta.get("partitioner_tag") == "is_forward":
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _save_before_writing(forward: Any, backward: Any, first_saved: int) -> None:
    """The backward graph may recompute from an input that the forward one overwrites. It gets a copy."""
    writes = [*filter(is_mutation, forward.nodes)]
    written_later = {node.args[0].name for node in backward.nodes if is_mutation(node)}
    written = {node.args[0] for node in writes if node.args[0].name not in written_later}
    output = forward.output_node()
    results = [*output.args[0]]
    for place, saved in enumerate(results):
        if place >= first_saved and torch.is_tensor(value_of(saved)) and base_of(saved) in written:
            with forward.inserting_before(output):
                results[place] = forward.call_function(aten.clone.default, (saved,))
            results[place].meta["val"] = value_of(saved)
    if results != [*output.args[0]]:
        output.args = (tuple(results),)
        for node in writes:
            output.prepend(node)


def _type_repeated_draws(forward: Any, backward: Any) -> None:
    """A checkpoint's draws come again with no example of their results. Their states are saved in order."""
    saved = forward.output_node().all_input_nodes
    states = [x for x in saved if is_item(x) and x.args[0].target is run_and_save_rng_state and not x.args[1]]
    inputs = (x for x in backward.find_nodes(op="placeholder") if x.name.startswith("rng_state_output"))
    for state, given in zip(states, inputs, strict=True):
        for repeat in given.users:
            repeat.meta["val"] = next((value_of(x) for x in state.args[0].users if x is not state), None)


def restore_checkpoints(module: Any) -> None:
    """For PyTorch to run Dynamo's graph. Its checkpoints are only for tracing, and would draw new numbers."""
    for part in [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]:
        for node in part.graph.find_nodes(op="call_function", target=tag_activation_checkpoint):
            node.target, node.kwargs = checkpoint, {"use_reentrant": False}
            part.recompile()
