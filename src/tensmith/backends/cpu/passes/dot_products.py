"""Puts products with weights on the CPU's dot-product instructions.

    matmul((x - zero) * s, w * t)    ->    (matmul(x, w, dot=dot_uint8_int8) - zero * sum(w)) * (s * t)

A quantised product arrives as an int32 product of centred operands, or as a float product of dequantised
ones. Either becomes a product of bytes or of 16-bit integers whose int32 sums are exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tensmith.backends.cpu.isa import isa_of
from tensmith.backends.cpu.kernels.conv.winograd import EXACT_FORMS, gains_in_int16
from tensmith.backends.cpu.kernels.gemm.int16_accumulation import suits_int16_accumulation
from tensmith.backends.cpu.kernels.gemm.problems import needs_padding
from tensmith.backends.cpu.passes.pad_convolutions import THIN_CHANNELS
from tensmith.base.dtypes import bfloat16, float32, int8, int16, int32, uint8
from tensmith.base.target import Target
from tensmith.compiler.fusion.group import is_depthwise, is_product
from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.compiler.passes.quantised_operands import Quantised, as_quantised, is_byte_valued
from tensmith.ir.expr.dots import BFLOAT16_PAIRS, BYTE_PAIRS, INT16_PAIRS, MIXED_BYTES, SIGNED_BYTES, Dot
from tensmith.ir.expr.size import Size, at_most, estimate, maximum, product
from tensmith.ir.graph.evaluate import evaluate, static_shape
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.creation import scalar, settle
from tensmith.ops.elementwise import cast, mul, sub
from tensmith.ops.movement import pad, pad_axis, reshaped
from tensmith.ops.precision import convert
from tensmith.ops.products import conv, matmul
from tensmith.ops.quantization import flipped
from tensmith.ops.reduction import reduce
from tensmith.ops.windows import Window

INTEGER_DOTS = (MIXED_BYTES, SIGNED_BYTES, BYTE_PAIRS, INT16_PAIRS)  # fastest first
SPEEDS = {BYTE_PAIRS: 1.7, INT16_PAIRS: 1.0}  # on x86 without VNNI
DEEPEST_EXACT_SUM = 2**31 // 255**2
DEEPEST_FLOAT_SUM = 2**24 // 383**2  # a signed byte less an unsigned zero point reaches 383


def use_integer_dots(graph: Graph, target: Target) -> Graph:
    dots = [dot for dot in INTEGER_DOTS if isa_of(target).dot_instruction(dot)]

    def prefers_winograd(node: Node, dot: Dot) -> bool:
        return MIXED_BYTES not in dots and dot in SPEEDS and gains_in_int16(node, target, SPEEDS[dot])

    return _share_centring(use_dots(graph, dots, prefers_winograd))


def use_bfloat16_dots(graph: Graph, target: Target) -> Graph:
    """Round float32 operands to bfloat16, where that is allowed and pays."""
    return use_dots(graph, [BFLOAT16_PAIRS]) if isa_of(target).rounds_to_bfloat16 else graph


def use_dots(
    graph: Graph, dots: Sequence[Dot], prefers_winograd: Callable[[Node, Dot], bool] = lambda *_: False
) -> Graph:
    """Give each product with weights the first of `dots` that suits its operands."""
    weights = find_weights(graph)

    def rule(node: Node, original: Node) -> Node | None:
        if original in weights or not is_product(node) or original.inputs[1] not in weights:
            return None
        if "dot" in node.attributes:
            return None
        if is_depthwise(node):
            return _with_dot(node, None)
        for dot in dots:
            if _takes_whole_lanes(node, dot) and (rewritten := _with_dot(node, dot)):
                if prefers_winograd(node, dot) and _suits_winograd(node):
                    return _with_dot(_with_attributes(node, winograd=True), INT16_PAIRS)
                return rewritten
        return None

    return rewrite(graph, rule)


def _with_attributes(node: Node, **changed: object) -> Node:
    return replace(node, attributes={**node.attributes, **changed})


def _share_centring(graph: Graph) -> Graph:
    """Let other readers start from the form that a product reads, so that only it is stored."""

    def rule(node: Node, original: Node) -> Node | None:
        if node.dtype is not int32:
            return None
        if node.op is cast and node.inputs[0].dtype in (int8, uint8):
            x, users = node.inputs[0], graph.users[original.inputs[0]]
            if any(user.op is flipped for user in users):
                return sub(cast(flipped(x), dtype=int32), scalar(128 if x.dtype is int8 else -128, int32))
            shared = any(user.op is cast and user.dtype is int16 for user in users)
            return cast(cast(x, dtype=int16), dtype=int32) if shared else None
        if node.op is sub and node.inputs[0].op is cast and is_byte_valued(node.inputs[1]):
            half = node.inputs[0].inputs[0]
            if half.dtype is int16 and is_byte_valued(half):
                return cast(sub(half, convert(node.inputs[1], int16)), dtype=int32)
        return None

    return rewrite(graph, rule)


def _takes_whole_lanes(node: Node, dot: Dot) -> bool:
    """Whether the depth is whole lanes, or can be padded to them."""
    depth = node.inputs[1].shape[-2]
    return node.op is matmul or node.attributes["groups"] == 1 or depth % dot.length == 0


def _with_dot(node: Node, dot: Dot | None) -> Node | None:
    """With no `dot`, the integers are summed as floats, which is exact while there are few terms."""
    x, w = node.inputs
    if dot is BFLOAT16_PAIRS:
        rounds = x.dtype is w.dtype is float32
        return _product(node, convert(x, bfloat16), convert(w, bfloat16), dot) if rounds else None
    left, right = as_quantised(x), as_quantised(w)
    if left is None or right is None or not _scales_factor_out(node, left, right):
        return None
    if dot is None:
        is_exact = at_most(_depth(node), DEEPEST_FLOAT_SUM)
        sums = conv(left.centred(float32), right.centred(float32), **node.attributes) if is_exact else None
    elif dot.left.itemsize == 1:
        sums = _of_bytes(node, left, right, dot)
    else:
        sums = _product(node, left.centred(int16), right.centred(int16), dot)
    if sums is None or left.scale is None or right.scale is None:
        return sums and convert(sums, int32)
    scale = settle(mul(settle(reshaped(left.scale, ())), settle(reshaped(right.scale, (right.scale.size,)))))
    return mul(convert(sums, float32), scale)


def _suits_winograd(node: Node) -> bool:
    left, right = map(as_quantised, node.inputs)
    assert left is not None and right is not None
    values = evaluate(right.centred(int16))
    return left.stores_its_zero and all(form.is_exact(values) for form in EXACT_FORMS.values())


def _scales_factor_out(node: Node, left: Quantised, right: Quantised) -> bool:
    if left.scale is None or right.scale is None:
        return left.scale is right.scale
    by_column = all(extent == 1 for extent in right.scale.shape[:-1])
    return left.scale.size == 1 and by_column and at_most(_depth(node), DEEPEST_EXACT_SUM)


def _depth(node: Node) -> Size:
    w = node.inputs[1]
    return w.shape[-2] if node.op is matmul else product(w.shape[:-1])


def _of_bytes(node: Node, left: Quantised, right: Quantised, dot: Dot) -> Node | None:
    """`(x - zero) @ w` as `x @ w - zero * sum(w)`, if the centred weights fit in a byte."""
    w = right.centred(int16)
    values = evaluate(w)
    lowest, highest = dot.right.limits
    if values.min() < lowest or values.max() > highest:
        return None
    if not left.stores_its_zero:  # which must stand in the padding
        return None
    shift = int(dot.left.limits[0] - left.stored.dtype.limits[0])
    x = flipped(left.stored) if shift else left.stored
    zero = scalar(0, int32) if left.zero is None else settle(reshaped(left.zero, ()))
    zero = settle(sub(zero, scalar(-shift, int32)))
    if dot is BYTE_PAIRS and not suits_int16_accumulation(
        values, estimate(_depth(node)), None if zero.data is None else int(zero.data)
    ):
        return None
    if node.op is conv:
        x, node = _padded_with(x, convert(zero, dot.left), node)
    sums = _product(node, x, convert(w, int8), dot)
    if zero.data is not None and zero.data == 0:
        return sums
    axes = (w.rank - 2,) if node.op is matmul else tuple(range(w.rank - 1))
    totals = reduce(convert(w, int32), combiner="sum", axes=axes)
    return sub(sums, mul(zero, totals))


def _padded_with(x: Node, zero: Node, node: Node) -> tuple[Node, Node]:
    """A convolution pads with 0, which is not what 0 is stored as."""
    windows = node.attributes["windows"]
    if (zero.data is not None and zero.data == 0) or not any(map(needs_padding, windows, x.shape[1:])):
        return x, node
    before = (0, *(window.before for window in windows), 0)
    after = (0, *(maximum(window.reach - extent, 0) for window, extent in zip(windows, x.shape[1:])), 0)
    unpadded = tuple(replace(window, before=0) for window in windows)
    return pad(x, zero, before=before, after=after), _with_attributes(node, windows=unpadded)


def _product(node: Node, x: Node, w: Node, dot: Dot) -> Node:
    if _packs_lines(node, dot):
        x, w, node = _lines_as_lanes(x, w, node, dot.length)
    assert node.op is not None
    if missing := -w.shape[-2] % dot.length:
        x = pad(x, scalar(0, x.dtype), before=(0,) * x.rank, after=(*(0,) * (x.rank - 1), missing))
        w = pad(w, scalar(0, w.dtype), before=(0,) * w.rank, after=(*(0,) * (w.rank - 2), missing, 0))
    return node.op(x, w, **node.attributes, dot=dot)


def _packs_lines(node: Node, dot: Dot) -> bool:
    """Whether a few channels leave lanes part empty, and every window starts at a whole lane of its line."""
    if node.op is not conv or node.rank < 3 or node.attributes["groups"] != 1:
        return False
    channels, window = static_shape(node.inputs[1].shape)[-2], node.attributes["windows"][-1]
    is_thin = channels <= THIN_CHANNELS and channels % dot.length != 0
    return is_thin and window.dilation == 1 and window.stride * channels % dot.length == 0


def _lines_as_lanes(x: Node, w: Node, node: Node, length: int) -> tuple[Node, Node, Node]:
    """Take each lane of a padded line as a pixel, whichever pixels its numbers come from."""
    *outer, window = node.attributes["windows"]
    *taps, size, channels, filters = static_shape(w.shape)
    strides = window.count + -(-size // window.stride) - 1
    after = strides * window.stride - window.before - x.shape[-2]
    x = pad_axis(x, scalar(0, x.dtype), x.rank - 2, window.before, after)
    step, lanes = window.stride * channels // length, -(-size * channels // length)
    w = reshaped(w, (*taps, size * channels, filters))
    w = pad_axis(w, scalar(0, w.dtype), len(taps), 0, -size * channels % length)
    return (
        reshaped(x, (*x.shape[:-2], strides * step, length)),
        reshaped(w, (*taps, lanes, length, filters)),
        _with_attributes(node, windows=(*outer, Window(lanes, window.count, step))),
    )
