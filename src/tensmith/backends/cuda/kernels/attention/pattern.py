"""The forms of attention that the template covers. Any other runs as separate kernels."""

from tensmith.backends.cuda.kernels.attention.tiling import tilings
from tensmith.base.dtypes import DType, bfloat16, float32
from tensmith.base.target import Target
from tensmith.compiler.fusion.claims import Claims
from tensmith.compiler.fusion.group import Group, is_view
from tensmith.compiler.fusion.patterns import attention_pattern
from tensmith.compiler.passes.softmax_form import Softmax, find_softmax
from tensmith.ir.graph.node import Node
from tensmith.ops.elementwise import cast
from tensmith.ops.reduction import reduce


def flash_pattern(target: Target, claims: Claims, node: Node) -> Group | None:
    group = attention_pattern(claims, node)
    if group is None or node.dtype is not float32:
        return None
    assert group.product is not None
    depth, width, dtype = node.inputs[0].shape[-1], group.product.shape[-1], operand_type(group, target)
    if not (isinstance(depth, int) and isinstance(width, int) and tilings(dtype, depth, width, target)):
        return None
    return group if softmax_of(group, dtype) else None


def operand_type(group: Group, target: Target) -> DType:
    """The type in which queries, keys, weights and values are multiplied."""
    assert group.scores is not None and group.product is not None
    first, *others = map(_narrowest, (*group.scores.inputs, group.product.inputs[1]))
    if first.is_half and others == [first, first]:
        return first
    return float32 if target.precision == "exact" else bfloat16


def softmax_of(group: Group, dtype: DType) -> Softmax | None:
    """The model may round the weights to `dtype`, since the kernel does."""
    weights = group.row_reduction[-1]
    while weights.op is cast and weights.dtype in (dtype, float32):
        weights = weights.inputs[0]
    form = find_softmax(weights) if weights.dtype is float32 else None
    reductions = {node for node in group.row_reduction if node.op is reduce}
    return form if form and reductions == {form.row_max, form.row_sum} else None


def is_widening(node: Node) -> bool:
    return node.op is cast and node.dtype is float32 and node.inputs[0].dtype.is_half


def _narrowest(node: Node) -> DType:
    while is_view(node) or is_widening(node):
        node = node.inputs[0]
    return node.dtype
