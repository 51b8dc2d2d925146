import numpy as np
import pytest
from ml_dtypes import bfloat16

from tensmith.llm import quantising
from tensmith.llm.quantising import BLOCK, Quantiser, column_sizes


def decoded(codes, scales, bits):
    levels = codes if bits == 8 else np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    return (levels - 2.0 ** (bits - 1)) * np.repeat(scales, BLOCK, 1)


def by_largest_weight(matrix, bits):
    """The usual rule, which puts each block's largest weight at the far end of the codes."""
    blocks, middle = matrix.reshape(-1, BLOCK), 2 ** (bits - 1)
    scales = (np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -middle).astype(np.float16)
    return (np.clip(np.rint(blocks / scales), -middle, middle - 1) * scales).reshape(matrix.shape)


@pytest.mark.parametrize("bits", [4, 8])
def test_the_search_beats_the_usual_rule_and_favours_important_inputs(bits, monkeypatch):
    monkeypatch.setattr(quantising, "CHUNK_ELEMENTS", 1000)
    matrix = np.random.default_rng(0).standard_t(6, (301, 96)).astype(bfloat16).astype(np.float32)
    awkward = np.float32([[0] * 45, [-3] * 45, [1e-12] * 45]).astype(bfloat16)
    with Quantiser(bits) as quantise:
        plain = decoded(*quantise(matrix), bits) - matrix
        weighted = decoded(*quantise(matrix, np.float32([10, 1, 1, 1] * 24)), bits) - matrix
        padded = decoded(*quantise(awkward), bits)
        uneven = matrix * np.float32([1, 0.05, 0] * 32)
        sizes = column_sizes(uneven)
        drowned = decoded(*quantise(uneven), bits) - uneven
        equalised = decoded(*quantise(uneven, None, sizes), bits) * sizes - uneven
    assert np.mean(equalised[:, 1::3] ** 2) < 0.05 * np.mean(drowned[:, 1::3] ** 2)
    assert np.mean(plain**2) < 0.96 * np.mean((by_largest_weight(matrix, bits) - matrix) ** 2)
    assert np.mean(weighted[:, ::4] ** 2) < 0.8 * np.mean(plain[:, ::4] ** 2)
    np.testing.assert_allclose(padded, np.pad(awkward.astype(float), ((0, 0), (0, 19))), atol=2e-3)
