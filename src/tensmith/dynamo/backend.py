"""Takes a graph from Dynamo. AOTAutograd makes it functional, and derives its backward graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.dynamo.fallback import report
from tensmith.dynamo.function import CompiledFunction
from tensmith.dynamo.randomness import without_random
from tensmith.dynamo.settings import Settings, checked_settings
from tensmith.frontend.aten.support import decompositions


def compile_fx(
    module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings, and means nothing here."""
    settings = checked_settings(options or {})
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    devices = {x.device.type for x in values if torch.is_tensor(x) and (x.ndim or not x.is_cpu)}
    if devices and "cpu" not in devices:
        return _in_pytorch(module, f"its tensors are on {', '.join(sorted(devices))}", settings)
    try:
        compiled = _through_aot_autograd(module, examples, settings)
    except TorchDynamoException:  # a request to trace again, or to break the graph
        raise
    except Exception as error:
        reason = f"AOTAutograd cannot trace it: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return _in_pytorch(module, reason, settings)

    def run(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except InputError:  # such as a bad index. No input has been written yet
            pass
        return module.forward(*arguments)  # to raise the error that eager mode does

    return run


def _through_aot_autograd(module: Any, examples: Sequence[Any], settings: Settings) -> Callable[..., Any]:
    def compile_graph(is_inference: bool, graph: Any, _: object) -> CompiledFunction:
        weights = torch._guards.TracingContext.get().fw_metadata.static_input_indices if is_inference else ()
        return CompiledFunction(graph, weights, settings)

    compiled: Callable[..., Any] = aot_autograd(
        inference_compiler=partial(compile_graph, True),
        fw_compiler=partial(compile_graph, False),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=without_random(decompositions()),
        keep_inference_input_mutations=True,
    )(module, examples)
    return compiled


def _in_pytorch(module: Any, reason: str, settings: Settings) -> Callable[..., Any]:
    def refuse(*arguments: object) -> NoReturn:
        raise error

    try:
        report({"the whole graph": reason}, settings.fallback)
    except UnsupportedError as refusal:  # Dynamo would wrap an error in compiling, or suppress it
        error = refusal
        return refuse
    forward: Callable[..., Any] = module.forward
    return forward
