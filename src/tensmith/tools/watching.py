"""`watch`: a model's intermediate tensors, and the first that is not finite."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from tensmith.api.options import Shapes, checked_options
from tensmith.api.sources import SourceLike
from tensmith.base.errors import InputError, TensmithError

if TYPE_CHECKING:
    from tensmith.tools.dissection import Dissection


class NonFiniteError(TensmithError):
    """What `watch` trapped. `node` is None if the tensor is an input of the model."""

    node: str | None
    tensor: str
    index: tuple[int, ...]  # of the first element that is not finite
    values: dict[str, NDArray[Any]]  # the tensor itself, and those watched before it


def watch(
    source: SourceLike,
    feeds: Mapping[str, object],
    names: Iterable[str] | None = None,
    *,
    trap: Literal["nan", "nonfinite"] | None = None,
    shapes: Shapes | None = None,
) -> dict[str, NDArray[Any]]:
    """Run an ONNX model in the interpreter, and return the named tensors.

    Args:
        names: Inputs, weights or outputs of nodes. None stands for every node's outputs.
        trap: Raise `NonFiniteError` at the first input or node that has a NaN ("nan"), or a NaN or an
            infinity ("nonfinite").
    """
    from tensmith.tools.dissection import Dissection

    if trap not in (None, "nan", "nonfinite"):
        raise InputError(f"trap must be 'nan', 'nonfinite' or None, not {trap!r}")
    if isinstance(names, str) or not isinstance(names, Iterable | None):
        raise InputError(f"names must be a list of tensors' names, not {names!r}")
    model = Dissection(source, feeds, checked_options(shapes, "host").shapes)
    # The values inside a model's functions have no names that a user could give.
    asked = [name for name in model.computed if "\0" not in name] if names is None else list(names)
    for name in asked:
        model.require_tensor(name)
    wanted, suspects = set(asked), _suspects(model) if trap else set()
    found: dict[str, NDArray[Any]] = {}
    with closing(
        model.interpret([name for name in model.values if name in wanted or name in suspects])
    ) as run:
        for name, value in run:
            if name in wanted:
                found[name] = np.array(value)
            if name in suspects and (bad := np.isnan(value) if trap == "nan" else ~np.isfinite(value)).any():
                raise _trapped(model, name, value, bad, found)
    return {name: found[name] for name in asked}


def _suspects(model: Dissection) -> set[str]:
    """Constants are left out: one that holds an infinity, as a mask or a limit does, is meant to."""
    computed = (name for name in model.computed if model.producers[name].proto.op_type != "Constant")
    return {name for name in (*model.feeds, *computed) if model.values[name].dtype.is_float}


def _trapped(
    model: Dissection, name: str, value: NDArray[Any], bad: NDArray[Any], found: dict[str, NDArray[Any]]
) -> NonFiniteError:
    from tensmith.tools.dissection import plain_name

    step, index = model.producers.get(name), tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
    name = plain_name(name)
    where = f"node {step.name!r} ({step.proto.op_type}) gives" if step else "the feeds hold"
    message = f"{where} {value[index]} in {name!r} at {list(index)}: {bad.sum():,} of {bad.size:,} elements"
    for operand in filter(model.values.__contains__, step.inputs if step else ()):
        node = model.values[operand]
        if node.is_constant and node.data is not None and not np.isfinite(node.data).all():
            message += f"; its constant input {plain_name(operand)!r} is not finite"
    error = NonFiniteError(message)
    error.node, error.tensor, error.index = step.name if step else None, name, index
    error.values = {**found, name: np.array(value)}
    return error
