"""A matrix that was quantised before it came, and keeps its own values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensmith import lang
from tensmith.api.compiling import compile
from tensmith.api.model import Model
from tensmith.base.resources import Closeable, close_all
from tensmith.ir.graph.evaluate import evaluate
from tensmith.ir.graph.node import constant
from tensmith.lang.expressions import Expr
from tensmith.ops.block_formats import BlockFormat
from tensmith.ops.linear import GROUP, Coding, decode_blocks

_CHUNK_ELEMENTS = 1 << 22  # that are converted at a time


@dataclass(frozen=True, eq=False)
class Coded:
    """It is indexed as an array is, by rows or by `[:, columns]`. `parts` are what `ops.linear` takes."""

    coding: Coding
    parts: tuple[NDArray[Any], ...]

    def __post_init__(self) -> None:
        for part in self.parts:
            part.flags.writeable = False  # or a constant would copy it

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.parts[1].shape[1] * self.coding.block

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, index: Any) -> "Stored":
        if isinstance(index, tuple):
            return self._columns(np.arange(self.shape[1])[index[1]])
        return Coded(self.coding, tuple(part[index] for part in self.parts))

    def astype(self, dtype: DTypeLike) -> NDArray[Any]:
        values, step = np.empty(self.shape, dtype), max(_CHUNK_ELEMENTS // self.shape[1], 1)
        for rows in (slice(first, first + step) for first in range(0, len(self), step)):
            values[rows] = evaluate(
                decode_blocks(*(constant(x[rows]) for x in self.parts), coding=self.coding)
            )
        return values

    def _columns(self, columns: NDArray[Any]) -> "Stored":
        """A cut through a super-block makes those smaller, and one through a block gives floats."""

        def are_whole(span: int) -> bool:
            return np.array_equal(columns, (columns[::span, None] // span * span + np.arange(span)).ravel())

        if np.array_equal(columns, np.arange(self.shape[1])):
            return self
        if not are_whole(GROUP):
            return self.astype(np.float32)[:, columns]
        coding, (codes, *factors) = self.coding, self.parts
        while coding.super_block and not are_whole(coding.super_block):
            coding = replace(coding, super_block=coding.super_block // 2)
        groups = codes.reshape(len(self), -1, 4 * coding.bits).take(columns[::GROUP] // GROUP, 1)
        spans = zip(factors, self.coding.spans, coding.spans)
        return Coded(
            coding,
            (groups.reshape(len(self), -1), *(x.take(columns[::new] // old, 1) for x, old, new in spans)),
        )


Stored: TypeAlias = "NDArray[Any] | Coded"  # a weight, as `[outputs, inputs]`


def form_of(matrix: Stored) -> object:
    """Matrices of one form can be `joined` and stay as small."""
    return (matrix.coding, matrix.parts[1].dtype) if isinstance(matrix, Coded) else None


def joined(matrices: Sequence[Stored]) -> Stored:
    """The rows of each, which are of one form."""
    if len(matrices) == 1:
        return matrices[0]
    if coded := [each for each in matrices if isinstance(each, Coded)]:
        return Coded(coded[0].coding, tuple(map(np.concatenate, zip(*(each.parts for each in coded)))))
    arrays = [np.asarray(each) for each in matrices]
    is_mixed = len({each.dtype for each in arrays}) > 1
    whole = np.concatenate([each.astype(np.float32) for each in arrays] if is_mixed else arrays)
    whole.flags.writeable = False
    return whole


def padded(matrix: Stored, multiple: int) -> Stored:
    """With zeros, both ways. A quantised matrix's rows are whole blocks already."""
    rows, columns = (-size % multiple for size in matrix.shape)
    if not (rows or columns):
        return matrix
    if isinstance(matrix, Coded):
        return Coded(matrix.coding, tuple(np.pad(part, ((0, rows), (0, 0))) for part in matrix.parts))
    return np.pad(matrix, ((0, rows), (0, columns)))


class Repacker(Closeable):
    """Turns a file's blocks into `Coded` matrices, with a compiled program for each format."""

    def __init__(self) -> None:
        self._models: dict[BlockFormat, Model] = {}

    def __call__(self, format: BlockFormat, rows: NDArray[np.uint8]) -> Coded:
        if format not in self._models:
            self._models[format] = compile(_repacking(format))
        blocks, step = rows.reshape(-1, format.size), _CHUNK_ELEMENTS // format.elements
        model = self._models[format]
        parts = [np.empty((len(blocks), int(each.shape[1])), each.dtype) for each in model.outputs]
        for chunk in (slice(first, first + step) for first in range(0, len(blocks), step)):
            out = {each.name: part[chunk] for each, part in zip(model.outputs, parts)}
            model.run({"blocks": blocks[chunk]}, out=out)
        return Coded(format.coding, tuple(part.reshape(len(rows), -1) for part in parts))

    def close(self) -> None:
        close_all([model.close for model in self._models.values()])


def _repacking(format: BlockFormat) -> Expr:
    blocks, coding = lang.var("blocks", ("count", format.size), "uint8"), format.coding
    codes, *factors = (
        lang.apply(lambda x, number: format.split(x)[number], blocks, number=number)
        for number in range(1 + len(coding.spans))
    )
    count, low, high = blocks.shape[0], coding.low_bits, coding.high_bits

    def packed(fields: Expr, bits: int) -> Expr:
        """Each run of the last axis becomes a byte."""
        whole = fields[..., 0]
        for at in range(1, 8 // bits):
            whole |= fields[..., at] << at * bits
        return whole

    words = codes.reshape(count, format.elements // GROUP, low, 4, coding.per_byte)
    stored = packed(words & (1 << low) - 1, low)
    if high:
        by_byte = (words >> low).transpose(0, 1, 3, 2, 4).reshape(*words.shape[:2], 4, high, 8 // high)
        stored = lang.concatenate([stored, packed(by_byte, high).transpose(0, 1, 3, 2)], axis=2)
    return lang.function([blocks], (stored.reshape(count, format.elements * coding.bits // 8), *factors))
