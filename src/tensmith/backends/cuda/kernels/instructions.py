"""The GPU's own instructions, as loop IR."""

from tensmith.backends.cuda.gpus import WARP
from tensmith.base.dtypes import int32, int64, uint16, uint32, uint64
from tensmith.ir.expr.scalar import Expr, Operand, bitcast, cast, expr
from tensmith.ir.expr.size import Size
from tensmith.ir.loop.builder import Builder

_ALL_LANES = expr(-1, int32)


def special_register(b: Builder, register: str, name: str, count: Size) -> Size:
    """An index below `count`. Knowing its range lets LLVM compute with it in 32 bits."""
    value = cast(bitcast(b.intrinsic(f"nvvm.read.ptx.sreg.{register}", (), int32)[0], uint32), int64)
    if isinstance(count, int):
        b.intrinsic("assume", (value < count,))
    return b.index(value, name, count)


def barrier(b: Builder) -> None:
    """Every thread of the block must come here, and then sees what the others have written."""
    b.intrinsic("nvvm.barrier.cta.sync.aligned.all", (expr(0, int32),))


def fence(b: Builder) -> None:
    """Order this thread's accesses for the whole GPU. LLVM drops the ordering of an atomic update."""
    b.intrinsic("nvvm.membar.gl")


def shuffle_lanes(b: Builder, mode: str, value: Expr, lane: Operand) -> Expr:
    """`value` from another lane of the warp, all of whose lanes must come here.

    By `mode`, that lane is `lane` ("idx"), this one's number xor `lane` ("bfly"), or `lane` before this
    one ("up"), where the first few keep their own values.
    """
    dtype = value.dtype
    if dtype.itemsize == 8:
        bits = bitcast(value, uint64)
        low, high = (cast(shuffle_lanes(b, mode, cast(x, uint32), lane), uint64) for x in (bits, bits >> 32))
        return bitcast(high << 32 | low, dtype)
    if dtype.is_half:
        return bitcast(shuffle_lanes(b, mode, bitcast(value, uint16), lane), dtype)
    if dtype.itemsize < 4:
        return cast(shuffle_lanes(b, mode, cast(value, int32), lane), dtype)
    clamp = expr(0 if mode == "up" else WARP - 1, int32)
    arguments = _ALL_LANES, bitcast(value, int32), cast(expr(lane, int32), int32), clamp
    return bitcast(b.intrinsic(f"nvvm.shfl.sync.{mode}.i32", arguments, int32)[0], dtype)
