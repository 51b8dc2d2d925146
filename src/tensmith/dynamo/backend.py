"""Takes a graph from Dynamo. PyTorch's own wrapper turns its mutations and aliases into plain results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd

from tensmith.api.options import checked_options
from tensmith.base.errors import InputError, UnsupportedError
from tensmith.dynamo.function import CompiledFunction
from tensmith.frontend.aten.traced import without_kept

_DEFAULTS = {"precision": "exact", "tuning": None, "threads": None, "check_weights": "contents"}


def compile_fx(
    module: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's settings, and means nothing here."""
    settings: dict[str, Any] = {**_DEFAULTS, **(options or {})}
    if unknown := settings.keys() - _DEFAULTS.keys():
        raise InputError(f"unknown options {sorted(unknown)}; choose from {', '.join(_DEFAULTS)}")
    if (check := settings["check_weights"]) not in ("contents", "version"):
        raise InputError(f"check_weights must be 'contents' or 'version', not {check!r}")
    checked = checked_options(None, "host", settings["precision"], settings["tuning"])
    results = module.graph.output_node().all_input_nodes
    if torch.is_grad_enabled() and any(
        getattr(node.meta.get("example_value"), "requires_grad", False) for node in results
    ):
        return _refuse_gradients

    def compile_core(core: Any, _: object) -> CompiledFunction:
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        return CompiledFunction(core, static, checked, settings["threads"], check == "contents")

    table = without_kept(dict(core_aten_decompositions()))
    compiled: Callable[..., Any] = aot_autograd(fw_compiler=compile_core, decompositions=table)(
        module, examples
    )
    return compiled


def _refuse_gradients(*arguments: object) -> NoReturn:
    """Raised by the call, since Dynamo would wrap an error in compiling, or suppress it."""
    raise UnsupportedError(
        "this call needs gradients, and Tensmith does inference only: "
        "make it under torch.no_grad() or torch.inference_mode()"
    )
