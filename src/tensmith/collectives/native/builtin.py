"""A prepared call as a built-in function of Python, `function(send, receive)`, which gives a `Status`.

Checking two arrays in Python, or passing them through ctypes, takes longer than a small collective does.
"""

from tensmith.base.dtypes import int32, int64, pointer
from tensmith.collectives.layout import DTYPE_WORD_SLOT, CallRecord, Routine, State, Status
from tensmith.collectives.native.view import View, follow, record
from tensmith.ir.expr.scalar import Expr, cast, equal, expr, not_equal
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ir.loop.nodes import Function

# Slots of NumPy's array object, which its binary interface keeps in place.
_HEAD = object.__basicsize__ // 8
_TYPE, _DATA, _RANK, _SHAPE, _DESCRIPTOR, _FLAGS = (_HEAD + slot for slot in (-1, 0, 1, 2, 5, 6))
_DENSE_AND_ALIGNED, _WRITABLE = 0x101, 0x400


def builtin_function() -> Function:
    """A `METH_FASTCALL` function, whose `self` is the array that holds the `CallRecord`."""
    b = Builder("builtin", returns=pointer)
    owner, arguments, _ = record(b, "self"), record(b, "arguments"), b.parameter("count", int64)
    call = follow(owner, _DATA)
    view = View.of_call(call)
    routines = view.state.view(pointer)
    send = _data(view, call, follow(arguments, 0), call[CallRecord.SEND_BYTES], _DENSE_AND_ALIGNED)
    receive = _data(
        view, call, follow(arguments, 1), call[CallRecord.RECEIVE_BYTES], _DENSE_AND_ALIGNED | _WRITABLE
    )
    view.state[State.CALLERS] += 1
    thread = b.call(routines[Routine.PyEval_SaveThread], (), pointer)
    status = view.status_of(Routine.RUN, call.base, send, receive)
    view.call(Routine.PyEval_RestoreThread, thread)
    view.state[State.CALLERS] -= 1
    _return(view, status)
    return b.finish()


def _return(view: View, status: Expr) -> None:
    b = view.state.builder
    b.return_(b.call(view.state.view(pointer)[Routine.PyLong_FromLong], (status,), pointer))


def _data(view: View, call: Array, array: Array, size: Expr, flags: int) -> Expr:
    b = call.builder
    data = b.cell(expr(0, pointer), "data")
    with b.if_(size >= 0):
        with b.if_(not_equal(array[_TYPE], view.state[State.ARRAY_TYPE])):
            _return(view, expr(Status.UNFIT))
        total = b.cell(call[CallRecord.ITEMSIZE], "total")
        with b.loop(b.index(cast(array.view(int32)[2 * _RANK], int64)), "axis") as axis:
            total.value *= follow(array, _SHAPE)[axis]
        same_type = equal(follow(array, _DESCRIPTOR)[DTYPE_WORD_SLOT], call[CallRecord.DTYPE_WORD])
        with b.if_(~(same_type & equal(total.value, size) & equal(array[_FLAGS] & flags, flags))):
            _return(view, expr(Status.UNFIT))
        data.value = array.view(pointer)[_DATA]
    return data.value
