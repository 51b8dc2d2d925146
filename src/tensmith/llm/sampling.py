"""Chooses the next token from its logits.

The steps are in `transformers`' order: biases, penalties, temperature, top-k, top-p, min-p.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import ModelError

_BLOCK = 256  # weights that a draw sums at once, since a running sum over them all is serial and slow
_WIDENING = 32  # how much less likely a token may be in each further search for the nucleus
_MOST_SCALE = 1e30  # keeps the reciprocal of any temperature a finite float32 above zero


class Chooser(Protocol):
    def choose(self, logits: NDArray[np.float32], history: Sequence[int]) -> int: ...


@dataclass(frozen=True)
class Sampler:
    """It has no state: a draw depends on the seed and the position, so any worker can make it at any time."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    biases: tuple[tuple[int, float], ...] = ()  # ids, and what is added to their logits
    prompt_tokens: int = 0  # which those two penalties pass over

    def choose(self, logits: NDArray[np.float32], history: Sequence[int]) -> int:
        """The next id. `history` is the prompt and all ids so far."""
        logits = self._adjusted(logits, history)
        best = int(logits.argmax())  # or the first NaN
        if not np.isfinite(logits[best]):
            raise ModelError(f"the logit of token {best} is {logits[best]}: the weights may be damaged")
        if self.temperature == 0:
            return best
        ids, weights = self.candidates(logits, logits[best])
        digest = hashlib.blake2b(b"%x %x" % (self.seed, len(history)), digest_size=8).digest()
        index = _draw(weights, (int.from_bytes(digest) >> 11) / 2**53)
        return index if ids is None else int(ids[index])

    def candidates(
        self, logits: NDArray[np.float32], highest: np.float32
    ) -> tuple[NDArray[np.intp] | None, NDArray[np.float32]]:
        """The tokens that may be drawn (None for all), and their probabilities relative to the highest."""
        ids = None
        if 0 < self.top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])  # ties stay
            logits = logits[ids]
        weights = logits - highest
        with np.errstate(over="ignore", under="ignore"):
            weights *= min(max(1 / self.temperature, 1 / _MOST_SCALE), _MOST_SCALE)
            np.exp(weights, out=weights)
        if self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        if self.min_p > 0:
            kept = np.flatnonzero(weights >= self.min_p)
            ids, weights = kept if ids is None else ids[kept], weights[kept]
        return ids, weights

    def _adjusted(self, logits: NDArray[np.float32], history: Sequence[int]) -> NDArray[np.float32]:
        if self.biases:
            logits, (ids, amounts) = logits.copy(), zip(*self.biases)
            logits[list(ids)] += amounts
        if self.repetition_penalty != 1:
            logits = _penalised(logits, history, self.repetition_penalty)
        if self.presence_penalty or self.frequency_penalty:
            made, counts = np.unique(np.array(history[self.prompt_tokens :], np.intp), return_counts=True)
            logits = logits.copy()
            logits[made] -= self.presence_penalty + self.frequency_penalty * counts
        return logits


def _penalised(logits: NDArray[np.float32], history: Sequence[int], penalty: float) -> NDArray[np.float32]:
    seen, result = np.fromiter(history, np.intp, len(history)), logits.copy()
    scores = logits[seen]
    result[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
    return result


def _nucleus(weights: NDArray[np.float32], share: float) -> NDArray[np.intp]:
    """The fewest indices, and at least one, that hold `share` of the weight. Only likely ones are sorted."""
    needed, floor = share * float(weights.sum()), 1.0
    while True:
        floor /= _WIDENING
        likely = np.flatnonzero(weights >= floor)
        values = weights[likely]
        if values.sum() >= needed or floor * len(weights) < 1e-9:  # the rest is lost in rounding
            break
    descending = np.sort(values)[::-1]
    count = min(int(descending.cumsum(dtype=np.float64).searchsorted(needed)) + 1, len(values))
    kept = values > descending[count - 1]
    kept[np.flatnonzero(values == descending[count - 1])[: count - np.count_nonzero(kept)]] = True
    return likely.compress(kept)


def _draw(weights: NDArray[np.float32], uniform: float) -> int:
    """The index at which the running sum passes `uniform` of the total: first its block, then itself."""
    block, uniform = _invert(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), uniform)
    return block * _BLOCK + _invert(weights[block * _BLOCK : (block + 1) * _BLOCK], uniform)[0]


def _invert(weights: NDArray[np.float32], uniform: float) -> tuple[int, float]:
    """An index with a weight above zero, and how far into that weight the draw fell."""
    sums = weights.cumsum(dtype=np.float64)
    point = min(uniform * sums[-1], np.nextafter(sums[-1], 0))
    index = int(sums.searchsorted(point, "right"))
    before = sums[index - 1] if index else 0.0
    return index, float((point - before) / (sums[index] - before))
