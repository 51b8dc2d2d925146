"""`compare`: checks a compiled model against a reference, and finds where it first goes wrong."""

import os
from collections.abc import Mapping, Sequence

from tensmith.api.options import Shapes, checked_options
from tensmith.api.sources import SourceLike
from tensmith.base.target import Target
from tensmith.tools.differences import Tolerance
from tensmith.tools.report import Comparison


def compare(
    source: SourceLike,
    feeds: Mapping[str, object],
    *,
    against: str | os.PathLike[str] | Mapping[str, object] | Sequence[object] = "interpreter",
    rtol: float | None = None,
    atol: float | None = None,
    shapes: Shapes | None = None,
    target: str | Target = "host",
    precision: str = "exact",
    threads: int | None = None,
    device: str | None = None,
) -> Comparison:
    """Run the optimised model, and name the first node that diverges when given the reference's inputs.

    Args:
        against: "interpreter", "onnxruntime", or saved tensors: `{name: array}`, a list of the outputs, or
            the path of an .npz file.
        rtol: Defaults by type and precision; 1e-4 for float32.
        atol: Defaults to `rtol` times each tensor's root mean square.

    The other arguments are those of `compile`.
    """
    from tensmith.tools.trial import Trial  # brings in ONNX and the compiler

    options = checked_options(shapes, target, precision, device=device)
    tolerance = Tolerance(rtol, atol, precision)
    return Trial(source, feeds, options, threads, tolerance, device).compare(against)
