"""Takes a graph from Dynamo. AOTAutograd makes it functional, and derives its backward graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch import config
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
from torch._inductor import config as inductor_config
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.dynamo.fallback import report
from tensmith.dynamo.function import CompiledFunction
from tensmith.dynamo.gpu import device_among
from tensmith.dynamo.overlaps import Overlaps
from tensmith.dynamo.randomness import without_random
from tensmith.dynamo.settings import Settings, checked_settings
from tensmith.dynamo.training import backward_autocast, forward_and_backward, restore_checkpoints
from tensmith.dynamo.writes import keep_written_strides, unsafe_write
from tensmith.frontend.aten.support import decompositions


def compile_fx(
    module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings, and means nothing here."""
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    devices = {x.device for x in values if torch.is_tensor(x) and (x.ndim or not x.is_cpu)}
    try:
        settings = checked_settings(options or {}, device_among(devices))
    except UnsupportedError as error:  # it cannot use the GPU, or else an option is at fault and raises again
        return _in_pytorch(module, str(error), checked_settings(options or {}))
    if devices and torch.device(settings.device) not in devices:
        return _in_pytorch(module, f"its tensors are on {', '.join(sorted(map(str, devices)))}", settings)
    if reason := unsafe_write(module.graph):
        return _in_pytorch(module, reason, settings)
    try:
        return _compile(module, examples, settings)
    except TorchDynamoException:  # a request to trace again, or to break the graph
        raise
    except Exception as error:
        reason = f"AOTAutograd cannot trace it: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return _in_pytorch(module, reason, settings)


def _compile(module: Any, examples: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    overlaps, everything, written = Overlaps(examples), range(len(examples)), set[int]()
    bare: list[CompiledFunction] = []  # the function, if it does all that the graph does

    def forward(graph: Any, _: object, *, is_inference: bool) -> CompiledFunction:
        metadata = torch._guards.TracingContext.get().fw_metadata
        if metadata.bw_donated_idxs:  # no saved tensor is overwritten here, so `retain_graph` can be allowed
            metadata.bw_donated_idxs.clear()
        changed = [place for place, info in enumerate(metadata.input_info) if info.mutates_data]
        # AOTAutograd merges inputs that overlap, and its positions are then not ours.
        written.update(everything if changed and len(metadata.input_info) != len(examples) else changed)
        function = CompiledFunction(graph, metadata.static_input_indices if is_inference else (), settings)
        if is_inference and _needs_no_wrapper(metadata, examples):
            bare.append(function)
        return function

    keep_written_strides(module)
    with (
        # It would replay an output's views on the merged input, and not on the one that they were taken from.
        config.patch(view_replay_for_aliased_outputs=not overlaps.among(examples, everything)),
        config.patch(backward_pass_autocast=backward_autocast()),
        inductor_config.patch(fallback_random=True),  # which makes FX keep the draws that nothing reads
    ):
        compiled = aot_autograd(
            inference_compiler=partial(forward, is_inference=True),
            fw_compiler=partial(forward, is_inference=False),
            bw_compiler=lambda graph, _: CompiledFunction(graph, (), settings),
            partition_fn=forward_and_backward,
            decompositions=_decompositions(),
            keep_inference_input_mutations=True,
        )(module, examples)
    restore_checkpoints(module)
    # It knows only of overlaps within one storage.
    traced = {overlap for overlap in overlaps.among(examples, written) if overlap[0]}

    def run(*arguments: Any) -> Any:
        has_tangents = forward_ad._current_level >= 0  # Dynamo has no guard for dual tensors
        if not has_tangents and (not written or overlaps.among(arguments, written) == traced):
            try:
                return bare[0](arguments) if bare else compiled(*arguments)
            except InputError:  # such as a bad index, for which PyTorch has an error of its own
                pass
        return module.forward(*arguments)

    return run


def _needs_no_wrapper(metadata: Any, examples: Sequence[Any]) -> bool:
    """Whether AOTAutograd's wrapper would do nothing. It takes as long as a small model does."""
    kinds = (*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta)
    return (
        not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled() or metadata.tokens)
        and metadata.grad_enabled_mutation is None
        and len(metadata.input_info) == len(examples)
        and all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in examples)
        and all(isinstance(kind, PlainTensorMeta) for kind in kinds)
        and not any(x.mutates_data or x.mutates_metadata for x in metadata.input_info)
        and all(x.output_type is OutputType.non_alias and not x.dynamic_dims for x in metadata.output_info)
    )


def _decompositions() -> dict[Any, Any]:
    table = without_random(decompositions())
    if hasattr(torch.ops.prims, "fma"):  # Dynamo makes it of an optimiser's `addcmul_`
        table[torch.ops.prims.fma.default] = lambda a, b, c: a * b + c
    return table


def _in_pytorch(module: Any, reason: str, settings: Settings) -> Callable[..., Any]:
    def refuse(*arguments: object) -> NoReturn:
        raise error

    try:
        report({"the whole graph": reason}, settings.fallback)
    except UnsupportedError as refusal:  # Dynamo would wrap an error in compiling, or suppress it
        error = refusal
        return refuse
    restore_checkpoints(module)
    forward: Callable[..., Any] = module.forward
    return forward
