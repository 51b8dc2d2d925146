"""The attributes that convolution and pooling share."""

from dataclasses import replace

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Size, ceil_div, maximum, minimum
from tensmith.ir.graph.node import Node, require
from tensmith.ops.windows import Window

_MODES = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
_LARGEST = 1 << 31  # keeps the products in an address within 64 bits


def read_windows(call: OnnxCall, x: Node, kernel: Shape) -> tuple[tuple[Window, ...], Shape]:
    """The window along each spatial axis of the channels-first `x`, and the padding after each."""
    rank = x.rank - 2
    require(rank >= 1, f"its input {x} has no spatial axes")
    require(len(kernel) == rank, f"its kernel has {len(kernel)} axes, but its input {x} needs {rank}")
    require(
        all(not isinstance(size, int) or size > 0 for size in kernel), f"its kernel {list(kernel)} is empty"
    )
    strides, dilations = (_per_axis(call, name, rank, least=1) for name in ("strides", "dilations"))
    pads = _per_axis(call, "pads", 2 * rank, least=0)
    mode = call.choice("auto_pad", *_MODES)
    windows, trailing = [], []
    for axis, (extent, size, stride, dilation) in enumerate(zip(x.shape[2:], kernel, strides, dilations)):
        span = (size - 1) * dilation + 1
        before: Size
        after: Size
        if mode.startswith("SAME"):
            count = ceil_div(extent, stride)
            padding = maximum((count - 1) * stride + span - extent, 0)
            before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
            after = padding - before
        else:
            before, after = (0, 0) if mode == "VALID" else (pads[axis], pads[rank + axis])
            slack = before + extent + after - span
            count = slack // stride + 1
            if call.flag("ceil_mode"):  # but no window may start in the trailing padding
                count = minimum(ceil_div(slack, stride) + 1, ceil_div(before + extent, stride))
        windows.append(Window(size, count, stride, dilation, before))
        trailing.append(after)
    return tuple(windows), tuple(trailing)


def read_spread(call: OnnxCall, x: Node, kernel: Shape) -> tuple[tuple[Window, ...], Shape]:
    """The reverse of `read_windows`: those that take a step for each pixel of `x`, and the image's sizes."""
    windows, trailing = read_windows(replace(call, attributes={**call.attributes, "auto_pad": ""}), x, kernel)
    rank, mode = len(windows), call.choice("auto_pad", *_MODES)
    extras, wanted = _per_axis(call, "output_padding", rank, least=0), call.get("output_shape")
    require(not wanted or len(wanted) in (rank, rank + 2), f"its output_shape {wanted} does not fit {x}")
    spread, space = [], []
    for axis, (window, extent, after, extra) in enumerate(zip(windows, x.shape[2:], trailing, extras)):
        whole = (extent - 1) * window.stride + (window.size - 1) * window.dilation + 1 + extra
        before, after = (0, 0) if mode == "VALID" else (window.before, after)
        size = whole - before - after
        if wanted or mode.startswith("SAME"):
            # SAME only ever crops, as in ONNX's shape inference and in ONNX Runtime.
            excess = maximum((window.size - 1) * window.dilation + 1 + extra - window.stride, 0)
            size = wanted[axis - rank] if wanted else whole - excess
            padding = maximum(whole - size, 0)
            before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
        spread.append(replace(window, count=extent, before=before))
        space.append(size)
    return tuple(spread), tuple(space)


def _per_axis(call: OnnxCall, name: str, count: int, least: int) -> tuple[int, ...]:
    values: tuple[int, ...] = call.get(name) or (least,) * count
    require(len(values) == count, f"it needs {count} {name}, but has {list(values)}")
    require(min(values) >= least, f"its {name} {list(values)} cannot be below {least}")
    if max(values) > _LARGEST:
        raise UnsupportedError(f"its {name} {list(values)} are too large")
    return values
