"""What older exporters wrote: operators that ONNX has dropped, or had not yet taken from ONNX Runtime."""

from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.operators import creation, indexing, movement, sampling
from tensmith.frontend.onnx.operators.products import scaled
from tensmith.frontend.onnx.registry import extension
from tensmith.ir.graph.node import Node, constant, require
from tensmith.ops.blocks import insist
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add
from tensmith.ops.movement import along, replaced, reshaped, same_shape, sliced
from tensmith.ops.precision import rounds_once


@extension("Scale", scale=1.0)
def scale(call: OnnxCall, x: Node) -> Node:
    return scaled(x, call["scale"])


@extension("ImageScaler", scale=1.0, bias=list[float])
@rounds_once
def image_scaler(call: OnnxCall, x: Node) -> Node:
    require(x.rank == 4, f"it needs images of four axes, but has {x}")
    if not (bias := call.get("bias")):
        return scale(call, x)
    x = same_shape(x, replaced(x.shape, 1, len(bias)))
    return add(scale(call, x), along(constant(bias, x.dtype), 1, 4))


@extension("Crop", border=tuple, scale=tuple)
def crop(call: OnnxCall, x: Node) -> Node:
    """`border` is the left, top, right and bottom. `scale` is not a factor, but the height and width kept."""
    border, kept = call.get("border", ()), call.get("scale")
    require(x.rank == 4 and len(border) == 4, "it needs images of four axes, and four borders")
    require(not kept or len(kept) == 2, "its scale must be a height and a width")
    require(min((*border, *(kept or ()))) >= 0, "its border and scale cannot be negative")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        extent, needed = x.shape[axis], before + (kept[axis - 2] if kept else after)
        insist(needed, extent, "it needs {} pixels along an axis, but has {}", needed, extent)
        x = sliced(x, axis, before, kept[axis - 2] if kept else extent - needed)
    return x


@extension("DynamicSlice", fixed=("starts", "ends", "axes"))
def dynamic_slice(call: OnnxCall, x: Node, starts: Node, ends: Node, axes: Node | None = None) -> Node:
    return indexing.slice_axes(call, x, starts, ends, axes)


@extension("com.microsoft.ExpandDims", fixed=("axis",))
def expand_dims(call: OnnxCall, x: Node, axis: Node) -> Node:
    return movement.unsqueeze(call, x, reshaped(axis, (1,)))


@extension("com.microsoft.GatherND", refuses="indices whose last size is symbolic")
def gather_nd(call: OnnxCall, x: Node, indices: Node) -> Node:
    return indexing.gather_nd(call, x, indices)


@extension("com.microsoft.GridSample", mode="bilinear", padding_mode="zeros", align_corners=0)
def grid_sample(call: OnnxCall, x: Node, grid: Node) -> Node:
    return sampling.grid_sample(call, x, grid)


@extension("com.microsoft.Range", fixed=("start", "limit", "delta"))
def range_(call: OnnxCall, start: Node, limit: Node, delta: Node | None = None) -> Node:
    return creation.range_(call, start, limit, delta or scalar(1, start.dtype))


@extension("com.microsoft.Trilu", upper=1)
def trilu(call: OnnxCall, x: Node, k: Node | None = None) -> Node:
    return indexing.trilu(call, x, k)
