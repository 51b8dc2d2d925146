"""Quantises matrices in blocks, with a compiled search for each block's scale."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.api.compiling import compile
from tensmith.lang.expressions import Expr

BLOCK = 32
CHUNK_ELEMENTS = 1 << 18  # of a matrix, widened at a time
# The codes that a block's largest weight is tried at, as distances from either end of their range. The
# negative end is one further from zero, so it is usually the better.
_BELOW_TOP = {4: np.linspace(-0.6, 0.8, 8), 8: np.linspace(0, 3.5, 8)}
_ABOVE_BOTTOM = {4: np.linspace(-1.1, 1.2, 24), 8: np.linspace(-0.25, 5.5, 24)}


class Quantiser:
    def __init__(self, bits: int) -> None:
        self.bits = bits
        self._model = compile(_search(bits))

    def __call__(
        self, matrix: NDArray[Any], importance: NDArray[np.float32]
    ) -> tuple[NDArray[np.uint8], NDArray[np.float16]]:
        """The codes and scales that `lang.linear` takes. A row is padded with zeros to whole blocks."""
        (rows, columns), spare = matrix.shape, -matrix.shape[1] % BLOCK
        importance = np.pad(importance, (0, spare)).reshape(-1, BLOCK)
        codes = np.empty((rows, importance.size * self.bits // 8), np.uint8)
        scales = np.empty((rows, len(importance)), np.float16)
        step = max(CHUNK_ELEMENTS // columns, 1)
        for part in (slice(first, first + step) for first in range(0, rows, step)):
            blocks = np.pad(matrix[part].astype(np.float32), ((0, 0), (0, spare))).reshape(
                -1, *importance.shape
            )
            codes[part], scales[part] = self._model.run({"blocks": blocks, "importance": importance})
        codes.flags.writeable = scales.flags.writeable = False  # or a constant would copy them
        return codes, scales

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _search(bits: int) -> Expr:
    """Tries 32 scales for each block, and keeps the one with the least weighted squared error."""
    blocks, importance = (
        lang.var("blocks", ("rows", "count", BLOCK)),
        lang.var("importance", ("count", BLOCK)),
    )
    middle = 2 ** (bits - 1)

    def levels(values: Expr, scales: Expr) -> Expr:
        inverse = lang.where(scales == 0, 0, 1 / scales)
        return lang.clip(lang.round(values * inverse), -middle, middle - 1)

    high, low = blocks.max(-1, keepdims=True), blocks.min(-1, keepdims=True)
    ends = np.concatenate([_ABOVE_BOTTOM[bits] - middle, middle - 1 - _BELOW_TOP[bits]]).astype(np.float32)
    candidates = (lang.where(high > -low, high, low) / ends).astype("float16")
    values, tried = blocks[..., None], candidates.astype("float32")[..., None, :]
    errors = (lang.square(values - levels(values, tried) * tried) * importance[..., None]).sum(-2)
    scales = lang.take_along_axis(candidates, lang.argmin(errors, -1, keepdims=True), -1)
    codes = (levels(blocks, scales.astype("float32")) + middle).astype("uint8").reshape(blocks.shape[0], -1)
    packed = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return lang.function([blocks, importance], (packed, scales[..., 0]))
