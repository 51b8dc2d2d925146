"""Quantises matrices in blocks, with a compiled search for each block's scale."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.api.compiling import compile
from tensmith.base.resources import Closeable
from tensmith.lang.expressions import Expr
from tensmith.llm.sharding import BLOCK

Vector: TypeAlias = NDArray[np.float32]

SAMPLED_ROWS = 1024
MOST_EQUALISING = 64
CHUNK_ELEMENTS = 1 << 18  # of a matrix, widened at a time
# The codes that a block's largest weight is tried at, as distances from either end of their range. The
# negative end is one further from zero, so it is usually the better.
_BELOW_TOP = {4: np.linspace(-0.6, 0.8, 8), 8: np.linspace(0, 3.5, 8)}
_ABOVE_BOTTOM = {4: np.linspace(-1.1, 1.2, 24), 8: np.linspace(-0.25, 5.5, 24)}


def column_sizes(matrix: NDArray[Any]) -> Vector:
    """Each column's root mean square, relative to the whole matrix's."""
    squares = np.square(matrix[:: max(len(matrix) // SAMPLED_ROWS, 1)].astype(np.float32)).mean(0)
    relative = np.sqrt(squares / max(squares.mean(), np.finfo(np.float32).tiny))
    return np.asarray(np.clip(relative, 1 / MOST_EQUALISING, MOST_EQUALISING), np.float32)


class Quantiser(Closeable):
    def __init__(self, bits: int) -> None:
        self.bits = bits
        self._model = compile(_search(bits))

    def __call__(
        self, matrix: NDArray[Any], gain: Vector | None = None, sizes: Vector | None = None
    ) -> tuple[NDArray[np.uint8], NDArray[np.float16]]:
        """The codes and scales of `matrix / sizes` that `lang.linear` takes, padded to whole blocks.

        `gain` says how large each column's inputs tend to be.
        """
        (rows, columns), spare = matrix.shape, -matrix.shape[1] % BLOCK
        count, step = (columns + spare) // BLOCK, max(CHUNK_ELEMENTS // columns, 1)
        feeds = {
            name: np.pad(
                np.ones(columns, np.float32) if each is None else each, (0, spare), constant_values=1
            )
            for name, each in (("gain", gain), ("sizes", sizes))
        }
        feeds = {name: each.reshape(count, BLOCK) for name, each in feeds.items()}
        codes = np.empty((rows, count * BLOCK * self.bits // 8), np.uint8)
        scales = np.empty((rows, count), np.float16)
        for part in (slice(first, first + step) for first in range(0, rows, step)):
            stored = np.pad(matrix[part].astype(np.float32), ((0, 0), (0, spare)))
            codes[part], scales[part] = self._model.run({"stored": stored.reshape(-1, count, BLOCK), **feeds})
        codes.flags.writeable = scales.flags.writeable = False  # or a constant would copy them
        return codes, scales

    def close(self) -> None:
        self._model.close()


def _search(bits: int) -> Expr:
    """Tries 32 scales for each block, and keeps the one with the least weighted squared error."""
    stored = lang.var("stored", ("rows", "count", BLOCK))
    gain, sizes = (lang.var(name, ("count", BLOCK)) for name in ("gain", "sizes"))
    blocks = stored / sizes
    # Large weights count for more. Clipping them lowers the plain error, yet harms the model.
    squares = lang.square(blocks)
    importance = lang.square(gain * sizes) * (squares + squares.mean(-1, keepdims=True))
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
    return lang.function([stored, gain, sizes], (packed, scales[..., 0]))
