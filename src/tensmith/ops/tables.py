"""Looks elements up in a table that is known at compile time."""

import numpy as np

from tensmith.base.dtypes import int64
from tensmith.ir.graph.evaluate import Array
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, equal, is_nan, less_equal, logical_and, sub, where
from tensmith.ops.indexing import gather
from tensmith.ops.movement import expand
from tensmith.ops.precision import convert

# Integer keys index an array directly if it would be this short, or have this few entries for each.
_SHORT_SPAN, _SPAN_PER_KEY = 1024, 8


def looked_up(x: Node, keys: Array, values: Array, default: float) -> Node:
    """The value of the last key that equals each element, or else `default`. A NaN matches any NaN."""
    if x.dtype.is_float and (nans := np.isnan(keys)).any():
        return where(is_nan(x), constant(values[nans][-1]), looked_up(x, keys[~nans], values[~nans], default))
    keys, firsts = np.unique(keys[::-1], return_index=True)
    entries = np.append(values[::-1][firsts], np.array(default, values.dtype))
    if not len(keys):
        return expand(constant(entries[0]), shape=x.shape)
    if x.dtype.is_integer:
        x, keys = convert(x, int64), keys.astype(np.int64)
        low, high = int(keys[0]), int(keys[-1])
        if (span := high - low + 1) <= max(_SHORT_SPAN, _SPAN_PER_KEY * len(keys)):
            table = np.full(span + 1, entries[-1])
            table[keys - low] = entries[:-1]
            inside = logical_and(less_equal(scalar(low, int64), x), less_equal(x, scalar(high, int64)))
            return _read(table, where(inside, sub(x, scalar(low, int64)), scalar(span, int64)))
    place = _last_at_most(x, keys)
    return _read(entries, where(equal(_read(keys, place), x), place, scalar(len(keys), int64)))


def _last_at_most(x: Node, keys: Array) -> Node:
    """A binary search of ascending keys, with the same steps for every element. It gives 0 below them all."""
    table, place, count = constant(keys), scalar(0, int64), len(keys)
    while count > 1:
        middle = add(place, scalar(count // 2, int64))
        place = where(less_equal(gather(table, middle, axis=0), x), middle, place)
        count -= count // 2
    return place


def _read(table: Array, places: Node) -> Node:
    return gather(constant(table), places, axis=0)
