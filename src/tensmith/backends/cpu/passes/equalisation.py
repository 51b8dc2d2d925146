"""Finds a factor for each channel of a product's input, by which its weights are divided, before rounding.

A channel's effect is the size of its inputs times that of its weights, and rounding errors are least when the
two operands share it equally. The inputs' sizes are known after a normalisation. Elsewhere a guess does harm,
so only a channel whose weights are far from the usual is scaled, as if its inputs made up for them.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.ir.graph.evaluate import evaluate
from tensmith.ir.graph.node import Node
from tensmith.ops.elementwise import add, div, mul

SAFE_PEAKS = 2.0**-60, 2.0**60  # of weights that no factor can take out of float32's range
LEAST_FACTOR = 2.0**-40
USUAL_SPREAD = 4  # of effects, either side of their median
USUAL_SHARE = 0.85
PIECE = 256  # channels that are worked on together


def channel_energy(weight: NDArray[Any], groups: int) -> NDArray[Any] | None:
    """Each input channel's sum of squares, once every column has a peak of 1. None for unsafe weights."""
    channels, matrix = weight.shape[-2], weight.reshape(-1, weight.shape[-1])
    peaks = np.maximum(matrix.max(0), -matrix.min(0))
    if not SAFE_PEAKS[0] < peaks.max() < SAFE_PEAKS[1]:
        return None
    shares = (1 / np.maximum(peaks, SAFE_PEAKS[0])).reshape(groups, -1)
    energy = np.zeros((groups, channels))
    for tap in matrix.reshape(-1, channels, *shares.shape):
        for first in range(0, channels, PIECE):
            scaled = tap[first : first + PIECE] * shares
            energy[:, first : first + PIECE] += np.einsum("cgf,cgf->gc", scaled, scaled)
    return energy.ravel()


def equalising_factors(x: Node, energy: NDArray[Any], weights: Collection[Node]) -> NDArray[Any]:
    """They are 1 at most, and 0 for a channel that has no weights."""
    sizes = _normalised_sizes(x, weights)
    effects = np.sqrt(energy) * (1 if sizes is None else sizes)
    effects = np.maximum(effects / np.median(effects[effects > 0]), LEAST_FACTOR)
    # Where many are far above the median, as with features in their own units, none is usual.
    spread = 1 if np.quantile(effects, USUAL_SHARE) > USUAL_SPREAD else USUAL_SPREAD
    usual = effects.clip(1 / spread, spread)
    factors = effects / (usual if sizes is None else np.sqrt(usual) * sizes)
    return np.where(energy > 0, np.maximum(factors / factors.max(), LEAST_FACTOR), 0)


def _normalised_sizes(x: Node, weights: Collection[Node]) -> NDArray[Any] | None:
    """If `x` is `rows * a factor for each row * scale + bias`, the size of each channel."""

    def split(node: Node) -> tuple[Node, NDArray[Any] | None]:
        for rest, vector in (node.inputs, node.inputs[::-1]):
            if vector in weights and vector.size == x.shape[-1] and vector.shape[-1:] == x.shape[-1:]:
                return rest, evaluate(vector).ravel().astype(np.float64)
        return node, None

    scaled, bias = split(x) if x.op is add else (x, None)
    rows, scale = split(scaled) if scaled.op is mul else (scaled, None)
    if scale is None or rows.op not in (mul, div):
        return None
    sizes = np.hypot(scale, 0 if bias is None else bias)
    is_normalised = any(each.shape[-1:] == (1,) and each not in weights for each in rows.inputs)
    if not is_normalised or not 0 < sizes.max() < np.inf:
        return None
    return np.asarray(np.maximum(sizes / sizes.max(), np.sqrt(LEAST_FACTOR)))
