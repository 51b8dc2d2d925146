"""The product in a mixture of experts, which reads only the weights of the experts that are chosen."""

from typing import Any

from tensmith.base.dtypes import float32
from tensmith.base.errors import UnsupportedError
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, require
from tensmith.ir.graph.types import TensorType
from tensmith.ops.routine import Loops, routine

EXPERT_GRANULE = 32  # each expert has a multiple of this many outputs, so that no panel holds two experts


def _result_type(x: Tensor, weight: Tensor, *_: Tensor, experts: int, **__: Any) -> TensorType:
    require(weight.shape[0] % (experts * EXPERT_GRANULE) == 0, "the weight cannot be split among the experts")
    return TensorType(float32, (x.shape[0], weight.shape[0] // experts))


def _flops(x: Tensor, weight: Tensor, *_: Tensor, experts: int, **__: Any) -> Size:
    return 2 * x.shape[0] * x.shape[1] * (weight.shape[0] // experts)


@routine(_result_type, _flops)
def expert_linear(kernel: Loops, node: Node) -> None:
    """As `linear`, where the weight is all the `experts`' end to end, and each row of `x` takes one.

    After the weight's parts comes each row's expert, which must be in range and in ascending order.
    """
    raise UnsupportedError(f"{kernel.target.name} has no kernel for a mixture of experts")
