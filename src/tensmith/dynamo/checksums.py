"""Tells whether a tensor still holds what was compiled in.

PyTorch's version counter misses writes through `.data`, NumPy and DLPack, and tensors made in inference mode
have none. Only the contents can tell, so a compiled kernel sums them at the speed of memory.
"""

import ctypes
from typing import Any, BinaryIO

import numpy as np

from tensmith.api.compiling import cached_model
from tensmith.api.model import Model
from tensmith.api.options import checked_options
from tensmith.backends import backend_for
from tensmith.base.dtypes import uint32
from tensmith.compiler.pipeline import compile_graph
from tensmith.ir.expr.formula import Formula, Tensor, compute, sum_over
from tensmith.ir.expr.scalar import Expr, expr
from tensmith.ir.expr.size import Size, symbol
from tensmith.ir.graph.graph import trace
from tensmith.ir.graph.node import op, placeholder

_ROW_WORDS = 4096


@op
def checksum(words: Tensor) -> Formula:
    """Each step can be undone, so a change to one word always shows. Others escape once in 2**32."""

    def term(row: Size, column: Size) -> Expr:
        mixed = words[row, column] + expr(column, uint32) * 0x9E3779B1
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
            mixed = (mixed ^ (mixed >> shift)) * factor
        return mixed ^ (mixed >> 16)

    return compute(uint32, (words.shape[0], 1), lambda i, _: sum_over((_ROW_WORDS,), lambda j: term(i, j)))


def checksum_model(threads: int | None) -> Model:
    options = checked_options(None, "host")

    def write(file: BinaryIO) -> None:
        words = placeholder("words", uint32, (symbol("rows"), _ROW_WORDS))
        compile_graph(trace([words], {"sums": checksum(words)}), backend_for(options.target), file)

    return cached_model("checksums", options, threads, write)


class Snapshot:
    """Without a `summer`, it trusts the address and the version counter. It keeps no tensor alive."""

    def __init__(self, tensor: Any, summer: Model | None) -> None:
        self._summer = summer
        self._view(tensor)
        self._state = self._read(tensor)

    def matches(self, tensor: Any) -> bool:
        """Dynamo's guards have seen to its type, shape and strides."""
        if tensor.data_ptr() != self._address:
            self._view(tensor)
        return self._read(tensor) == self._state

    def _view(self, tensor: Any) -> None:
        self._address = tensor.data_ptr()
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        length = span * tensor.element_size() if tensor.numel() else 0
        memory = np.frombuffer(memoryview((ctypes.c_char * length).from_address(self._address)), np.uint8)
        # A tensor mapped from a file may start at any byte, and unaligned words would be copied at each call.
        start = min(-self._address % 4, length)
        end = length - (length - start) % (4 * _ROW_WORDS)
        self._rows = memory[start:end].view(np.uint32).reshape(-1, _ROW_WORDS)
        self._head, self._tail = memory[:start], memory[end:]

    def _read(self, tensor: Any) -> object:
        if self._summer is None:
            return self._address, None if tensor.is_inference() else tensor._version
        sums = self._summer.run({"words": self._rows})[0].tobytes() if len(self._rows) else None
        return sums, self._head.tobytes(), self._tail.tobytes()
