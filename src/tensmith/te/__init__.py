"""Tensor expressions and their schedules: the formulas and loops of the compiler's own kernels."""

from tensmith.ir.schedule.schedule import ScheduleError
from tensmith.te.building import Kernel, build, vector_lanes
from tensmith.te.functions import (
    ceil,
    cos,
    erf,
    exp,
    floor,
    log,
    max,
    maximum,
    min,
    minimum,
    prod,
    reduce_axis,
    sigmoid,
    sin,
    sqrt,
    sum,
    tanh,
    where,
)
from tensmith.te.operators import Operator, operator
from tensmith.te.scalars import Scalar
from tensmith.te.scheduling import Loop, Schedule, Stage
from tensmith.te.tensors import Tensor, compute, placeholder

__all__ = [
    "Kernel",
    "Loop",
    "Operator",
    "Scalar",
    "Schedule",
    "ScheduleError",
    "Stage",
    "Tensor",
    "build",
    "ceil",
    "compute",
    "cos",
    "erf",
    "exp",
    "floor",
    "log",
    "max",
    "maximum",
    "min",
    "minimum",
    "operator",
    "placeholder",
    "prod",
    "reduce_axis",
    "sigmoid",
    "sin",
    "sqrt",
    "sum",
    "tanh",
    "vector_lanes",
    "where",
]
