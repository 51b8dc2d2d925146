"""Reads the time in generated code, through a function that the host supplies."""

from tensmith.base.dtypes import int32, int64
from tensmith.base.os import MONOTONIC_CLOCK
from tensmith.ir.expr.scalar import Expr, expr
from tensmith.ir.loop.builder import Builder


def read_clock(b: Builder, clock_gettime: Expr) -> Expr:
    """Nanoseconds, as `time.monotonic_ns` counts them."""
    time = b.allocate(int64, 2, "time")
    b.call(clock_gettime, (expr(MONOTONIC_CLOCK, int32), time.base))
    return time[0] * 1_000_000_000 + time[1]
