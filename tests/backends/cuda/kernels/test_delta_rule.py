"""The gated delta rule, for sequences that start afresh, go on from a page, and cross into another."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tensmith.ops.delta_rule import apply_to_pages, delta_rule_on_pages
from tests.backends.cuda.kernels.compiled import Compiled
from tests.backends.cuda.kernels.gemm.test_tiles import spilled_bytes
from tests.compiler.harness import normal, tensor

WHERE = {"starts": [0, 2, 7], "sources": [-1, 3, 0, 0, 0, 2, 2], "targets": [3, 3, 0, 0, 2, 2, 2]}


@pytest.mark.parametrize(("depth", "panels", "lanes"), [(128, 2, 32), (10, 3, 2)])
def test_results_and_pages_follow_the_rule(depth, panels, lanes, tmp_path):
    rng, width = np.random.default_rng(0), panels * lanes
    q, k = rng.standard_normal((2, 7, 2, depth), np.float32) / depth**0.5
    pages, v, (decays, rates) = (
        normal(4, 4, panels, depth, lanes),
        normal(7, 4, width),
        rng.random((2, 7, 4), np.float32),
    )
    states, expected = pages.swapaxes(2, 3).reshape(4, 4, depth, width).astype(float), []
    for token, (source, target) in enumerate(zip(WHERE["sources"], WHERE["targets"])):
        key, query = k[token].repeat(2, 0), q[token].repeat(2, 0)
        state = states[source] * (source >= 0) * decays[token, :, None, None]
        change = rates[token, :, None] * (v[token] - np.einsum("hkv,hk->hv", state, key))
        states[target] = state + key[..., None] * change[:, None]
        expected.append(np.einsum("hkv,hk->hv", states[target], query))

    arrays = [pages, q, k, v, decays, rates, *map(np.array, WHERE.values())]
    inputs = [tensor(f"x{n}", *each.shape, dtype=each.dtype.name) for n, each in enumerate(arrays)]
    both = delta_rule_on_pages(*inputs[:-1])
    update = Compiled(inputs, apply_to_pages(inputs[0], both, inputs[2], inputs[4], *inputs[6:]))
    (results,), (after,) = Compiled(inputs, both).run(arrays), update.run(arrays)
    assert_allclose(results[:, :, 0], expected, atol=1e-5)
    assert_allclose(after.swapaxes(2, 3).reshape(states.shape), states, atol=1e-5)
    assert {size for ptx in update.ptx for size in spilled_bytes(ptx, "sm_90", tmp_path)} == {0}
