"""Pads the few channels of an image to a multiple of four, so that a convolution copies whole vectors.

    conv(x: [1, 224, 224, 3], w)    ->    conv(pad(x): [1, 224, 224, 4], pad(w))

Such an image mostly arrives channels-first, and the kernel that transposes it then pads it too.
"""

from tensmith.backends.cuda.kernels.gemm.operands import is_padded
from tensmith.compiler.fusion.group import is_product
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.creation import scalar
from tensmith.ops.movement import pad_axis
from tensmith.ops.products import conv

_VECTOR = 4
_THIN_CHANNELS = 16


def pad_thin_channels(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if node.op is not conv or not is_product(node) or node.attributes["groups"] != 1 or node.rank < 3:
            return None
        (x, w), channels = node.inputs, node.inputs[1].shape[-2]
        assert isinstance(channels, int)
        missing = -channels % _VECTOR
        if not 0 < 3 * missing <= channels <= _THIN_CHANNELS or _lines_are_vectors(node):
            return None
        x, w = (
            pad_axis(a, scalar(0, a.dtype), axis, 0, missing)
            for a, axis in ((x, x.rank - 1), (w, w.rank - 2))
        )
        return conv(x, w, **node.attributes)

    return rewrite(graph, rule)


def _lines_are_vectors(node: Node) -> bool:
    """Whether each line of a window is whole vectors already, as when an image is cut into patches."""
    windows, space = node.attributes["windows"], node.inputs[0].shape[1:-1]
    last = windows[-1]
    is_dense = last.dilation == 1 and last.before == 0 and not any(map(is_padded, windows, space))
    return is_dense and all(count % _VECTOR == 0 for count in (last.size, last.stride, space[-1]))
