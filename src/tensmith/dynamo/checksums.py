"""Tells whether tensors still hold what was compiled in.

PyTorch's version counter misses writes through `.data`, NumPy and DLPack, and tensors made in inference mode
have none. Only the contents can tell, so one call of a compiled kernel sums them all at the speed of memory.
"""

from collections.abc import Collection, Sequence
from typing import Any, BinaryIO

import numpy as np

from tensmith.api.compiling import cached_model
from tensmith.api.model import Model
from tensmith.api.options import checked_options
from tensmith.backends import backend_for
from tensmith.base.dtypes import int64, pointer, uint8, uint32
from tensmith.compiler.pipeline import compile_graph
from tensmith.dynamo.device import open_for_torch
from tensmith.dynamo.layouts import byte_span
from tensmith.ir.expr.scalar import Const, Expr, bitcast, cast, expr, iota
from tensmith.ir.expr.size import Size, symbol
from tensmith.ir.graph.graph import trace
from tensmith.ir.graph.node import Node, placeholder
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.lanes import SCALAR, across_lanes
from tensmith.ops.routine import Loops, routine

_PIECE_BYTES = 1 << 18
_LANES, _STREAMS = 16, 4  # a core reads several streams of memory faster than one
_AHEAD_WORDS = 512


def _mixed(word: Expr, position: Expr) -> Expr:
    """Each step can be undone, so a change to one word always shows. Others escape once in 2**32."""
    mixed = word + position * 0x9E3779B1
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        mixed = (mixed ^ (mixed >> shift)) * factor
    return mixed ^ (mixed >> 16)


@routine(lambda pieces: TensorType(uint32, pieces.shape[:1]), lambda pieces: pieces.shape[0] * _PIECE_BYTES)
def checksum(kernel: Loops, node: Node) -> None:
    """Of each piece of memory, given as its address and its count of bytes."""
    b, (pieces,) = kernel.b, node.inputs
    with kernel.task_loop(node.size) as piece:
        address, length = (kernel.read(pieces, (piece, field), SCALAR) for field in (0, 1))
        words, count = b.array(bitcast(address, pointer), uint32), b.index(length, "count")
        vectors, totals = count // (4 * _LANES), b.cell(Const(0, uint32, _LANES), "totals")

        def add(vector: Size) -> None:
            first = vector * _LANES
            b.prefetch(words.address(first + _AHEAD_WORDS), 2)
            totals.value += _mixed(words.load(first, _LANES), iota(_LANES, uint32) + expr(first, uint32))

        with b.loop(vectors // _STREAMS) as nth:
            for stream in range(_STREAMS):
                add(stream * (vectors // _STREAMS) + nth)
        with b.loop(vectors, begin=vectors // _STREAMS * _STREAMS) as nth:
            add(nth)
        total = b.cell(across_lanes("sum", totals.value), "total")
        with b.loop(count, begin=vectors * 4 * _LANES) as nth:
            total.value += _mixed(cast(words.view(uint8)[nth], uint32), expr(nth, uint32))
        kernel.output[piece] = total.value


def checksum_model(threads: int | None) -> Model:
    options = checked_options(None, "host")

    def write(file: BinaryIO) -> None:
        pieces = placeholder("pieces", int64, (symbol("count"), 2))
        compile_graph(trace([pieces], {"sums": checksum(pieces)}), backend_for(options.target), file)

    return cached_model("checksums", options, threads, write, open_for_torch)


class Snapshot:
    """It keeps no tensor alive."""

    def __init__(self, tensors: Sequence[Any], summer: Model | None, trusted: Collection[int] = ()) -> None:
        """`trusted` are the positions that have only their addresses and version counters compared."""
        self._summer, self._trusted = summer, list(trusted)
        self._addresses: list[int] = []
        self._summed = [place for place in range(len(tensors)) if place not in trusted]
        starts = [range(0, byte_span(tensors[place]), _PIECE_BYTES) for place in self._summed]
        self._owners = np.array([nth for nth, each in enumerate(starts) for _ in each], np.int64)
        self._places = [*self._trusted, *(self._summed[nth] for nth in self._owners)]  # of the state's parts
        pieces = [(start, min(each.stop - start, _PIECE_BYTES)) for each in starts for start in each]
        self._offsets = self._pieces = np.array(pieces, np.int64).reshape(-1, 2)
        self._state = self._read(tensors)

    def changed(self, tensors: Sequence[Any]) -> set[int]:
        """Their positions. Dynamo's guards have seen to their types, shapes and strides."""
        if (state := self._read(tensors)) == self._state:
            return set()
        return {place for place, new, old in zip(self._places, state, self._state) if new != old}

    def _read(self, tensors: Sequence[Any]) -> list[Any]:
        trusted = (tensors[place] for place in self._trusted)
        state = [(x.data_ptr(), None if x.is_inference() else x._version) for x in trusted]
        if self._summer is None or not self._summed:
            return state
        if (addresses := [tensors[place].data_ptr() for place in self._summed]) != self._addresses:
            pieces = self._offsets.copy()
            pieces[:, 0] += np.array(addresses, np.int64)[self._owners]
            self._pieces, self._addresses = pieces, addresses
        sums: Any = self._summer.run({"pieces": self._pieces})[0]
        return [*state, *sums.tensor.tolist()]
