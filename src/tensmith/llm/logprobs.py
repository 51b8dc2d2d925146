"""The model's own probabilities, before any bias, penalty, temperature or schema."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensmith.llm.sampling import Chooser


@dataclass(frozen=True)
class TokenLogprob:
    """A token, its log probability, and those of the likeliest ids in its place, in descending order."""

    id: int
    logprob: float
    top: dict[int, float]


def logprob_of(id: int, logits: NDArray[np.float32], count: int) -> TokenLogprob:
    shifted = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    top = np.argpartition(shifted, -count)[-count:].tolist() if count else []
    top.sort(key=lambda each: (-shifted[each], each))
    return TokenLogprob(id, float(shifted[id]), {each: float(shifted[each]) for each in top})


class Recording:
    def __init__(self, chooser: Chooser, count: int, records: list[TokenLogprob]) -> None:
        self._chooser, self._count, self._records = chooser, count, records

    def choose(self, logits: NDArray[np.float32], history: Sequence[int]) -> int:
        id = self._chooser.choose(logits, history)
        self._records.append(logprob_of(id, logits, self._count))
        return id
