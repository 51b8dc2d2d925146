"""Rounds a float32 weight as it is packed, with a scale for each column at each tap and block."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.backends.cpu.kernels.rounded.formats import COLUMN_NORM, RowFormat, hadamard

LEAST_PEAK = 2.0**-100  # keeps the factor that rounds a column finite
PIECE = 1 << 18  # numbers that are worked on together, in L2


@dataclass(frozen=True)
class RoundedPanels:
    """Packs `[taps, channels, groups, columns]` as 32-bit words.

    Each segment of a panel has rows of integers, then one of scales, and then, if the left operand's zero is
    not 0, one of the sums that cancel it.
    """

    form: RowFormat
    taps: int
    columns: int
    width: int

    @property
    def segment_rows(self) -> int:
        return self.form.depth + 1 + bool(self.form.zero)

    @property
    def shape(self) -> tuple[int, ...]:
        panels = -(-self.columns // self.width)
        return self.form.groups, panels, self.taps * self.form.blocks, self.segment_rows, self.width

    def __call__(self, weight: NDArray[Any]) -> NDArray[Any]:
        form, packed = self.form, np.zeros(self.shape, np.float32)
        source = weight.reshape(self.taps, form.channels, form.groups, self.columns)
        count = max(PIECE // (self.taps * form.blocks * form.size * self.width), 1)
        for group in range(form.groups):
            for first in range(0, self.shape[1], count):
                panels = packed[group, first : first + count]
                piece = np.zeros((self.taps, form.blocks * form.size, len(panels) * self.width), np.float32)
                columns = source[:, :, group, first * self.width : (first + count) * self.width]
                piece[:, : form.channels, : columns.shape[-1]] = columns
                words = self._words(piece.reshape(self.shape[2], form.size, -1))
                panels[...] = np.moveaxis(words.reshape(*words.shape[:2], -1, self.width), 2, 0).view(
                    np.float32
                )
        return packed

    def _words(self, blocks: NDArray[Any]) -> NDArray[Any]:
        """From `[segments, size, columns]`."""
        form, (segments, _, columns) = self.form, blocks.shape
        if form.radix > 1:
            parts = blocks.reshape(-1, form.radix, form.lanes * columns).swapaxes(0, 1)
            blocks = np.stack(hadamard(list(parts)), 1).reshape(blocks.shape)
        peaks = np.maximum(np.maximum(blocks.max(1), -blocks.min(1)), LEAST_PEAK)[:, None]
        blocks = blocks / peaks
        tops = np.full_like(peaks, form.dot.right.limits[1])
        if form.by_norm:
            norms = np.sqrt(np.einsum("skc,skc->sc", blocks, blocks))[:, None]
            tops = np.minimum(tops, COLUMN_NORM / np.maximum(norms, 1))
        levels = np.rint(blocks * tops).astype(form.dot.right.numpy)
        words = np.empty((segments, self.segment_rows, columns), np.int32)
        lanes = words.view(levels.dtype).reshape(segments, -1, columns, form.dot.length)
        for place in range(form.dot.length):
            lanes[:, : form.depth, :, place] = levels[:, place :: form.dot.length]
        words.view(np.float32)[:, form.depth] = (peaks / tops * (form.step / form.radix))[:, 0]
        if form.zero:
            words[:, form.depth + 1] = -form.zero * levels.sum(1, dtype=np.int32)
        return words
