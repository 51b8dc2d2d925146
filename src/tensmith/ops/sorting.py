"""Stable sorts, as loops for routines to use."""

from collections.abc import Callable

from tensmith.base.dtypes import DType, int32, int64, uint32, uint64
from tensmith.ir.expr.scalar import (
    Const,
    Expr,
    Operand,
    bitcast,
    cast,
    equal,
    expr,
    not_equal,
    select,
    smaller,
)
from tensmith.ir.expr.size import Size
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ops.routine import Loops

DIGIT_BITS = 8
FEW_KEYS = 48  # for so few, insertion costs less than walking the buckets


def key_type(dtype: DType) -> DType:
    return uint64 if dtype.itemsize == 8 else uint32


def sort_key(value: Expr, descending: bool) -> Expr:
    """An unsigned number in the wanted order. NaNs are equal and the largest, and both zeros are equal."""
    unsigned = key_type(value.dtype)
    sign = Const(1 << unsigned.bits - 1, unsigned)
    if value.dtype.is_float:
        value = cast(value, value.dtype.arithmetic)
        bits = bitcast(value, unsigned)
        key = select(not_equal(value, value), unsigned.limits[1], select(value < 0, ~bits, bits | sign))
    elif value.dtype.kind == "int":
        key = bitcast(cast(value, int64 if unsigned is uint64 else int32), unsigned) ^ sign
    else:
        key = cast(value, unsigned)
    return ~key if descending else key


class RadixSorter:
    """Up to `capacity` keys, each with its place in the data. It sorts them from the lowest digit up."""

    def __init__(self, kernel: Loops, dtype: DType, capacity: Size) -> None:
        self._b, self._capacity = kernel.b, capacity
        self.keys, self.places = (kernel.scratch(each, 2 * capacity) for each in (key_type(dtype), int64))
        self._buckets = kernel.scratch(int64, 1 << DIGIT_BITS)
        self.count = kernel.b.cell(expr(0), "count")

    def offer(self, key: Expr, place: Operand, is_wanted: Expr) -> None:
        """There must be room for it, wanted or not: a branch here would often be mispredicted."""
        at = self.count.value
        self.keys[at], self.places[at] = key, place
        self.count.value = at + cast(is_wanted, int64)

    def sort(self) -> None:
        count = self._b.index(self.count.value, "count")
        with self._b.if_(expr(count) <= FEW_KEYS):
            self._by_insertion(count)
        with self._b.else_():
            self._by_digits(count)

    def _by_insertion(self, count: Size) -> None:
        b, keys, places = self._b, self.keys, self.places
        with b.loop(count) as i:
            key, place, at = keys[i], places[i], b.cell(expr(i), "at")
            with b.loop(i, "step"):
                with b.if_(keys[at.value - 1] <= key):
                    b.break_()
                keys[at.value], places[at.value] = keys[at.value - 1], places[at.value - 1]
                at.value -= 1
            keys[at.value], places[at.value] = key, place

    def _by_digits(self, count: Size) -> None:
        """A pass moves everything to the other half of the memory. A digit that all share needs none."""
        b, dtype, last = self._b, self.keys.dtype, (1 << DIGIT_BITS) - 1
        differing, source, first = (
            b.cell(Const(0, dtype), "differing"),
            b.cell(expr(0), "source"),
            self.keys[0],
        )
        with b.loop(count) as i:
            differing.value |= self.keys[i] ^ first
        with b.loop(dtype.bits // DIGIT_BITS, "digit") as digit:
            shift = expr(digit * DIGIT_BITS, dtype)
            with b.if_(not_equal(differing.value >> shift & last, 0)):
                self._distribute(count, source.value, lambda key: key >> shift & last)
                source.value = self._capacity - source.value
        with b.if_(not_equal(source.value, 0)), b.loop(count) as i:
            self.keys[i], self.places[i] = self.keys[self._capacity + i], self.places[self._capacity + i]

    def _distribute(self, count: Size, source: Expr, digit_of: Callable[[Expr], Expr]) -> None:
        b, buckets, total = self._b, self._buckets, self._b.cell(self._capacity - source, "total")
        keys, places = self.keys.shifted(source), self.places.shifted(source)
        with b.loop((1 << DIGIT_BITS) // 4) as i:
            buckets[4 * i] = Const(0, int64, 4)
        with b.loop(count) as i:
            buckets[digit_of(keys[i])] += 1
        with b.loop(1 << DIGIT_BITS) as i:
            buckets[i], total.value = total.value, total.value + buckets[i]
        with b.loop(count) as i:
            digit = digit_of(key := keys[i])
            at = buckets[digit]
            buckets[digit], self.keys[at], self.places[at] = at + 1, key, places[i]


def merge_sort(b: Builder, order: Array, count: Size, precedes: Callable[[Expr, Expr], Expr]) -> Array:
    """Sort the first `count` items of `order`, stably. It needs room for as many again."""
    width, source, left, middle, right, end = (b.cell(expr(first)) for first in (1, 0, 0, 0, 0, 0))
    with b.forever():
        with b.if_(width.value >= count):
            b.break_()
        old, new = order.shifted(source.value), order.shifted(count - source.value)
        end.value = 0
        with b.loop(count) as i:
            with b.if_(equal(end.value, i)):
                left.value = i
                right.value = middle.value = smaller(width.value + i, count)
                end.value = smaller(middle.value + width.value, count)
            first, second = (old[smaller(side.value, count - 1)] for side in (left, right))
            overtakes = precedes(second, first)
            takes_right = b.let((left.value >= middle.value) | ((right.value < end.value) & overtakes))
            new[i] = select(takes_right, second, first)
            left.value += cast(~takes_right, int64)
            right.value += cast(takes_right, int64)
        width.value, source.value = width.value * 2, count - source.value
    return order.shifted(source.value)
