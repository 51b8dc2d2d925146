import numpy as np
from onnx import helper

import tensmith
from tensmith.backends import backend_for
from tensmith.base.host import host_target
from tensmith.compiler.fusion.fuse import fuse
from tensmith.compiler.observer import Observer
from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.compiler.pipeline import optimise
from tests.frontend.onnx.models import assert_same, imported
from tests.frontend.onnx.operators.oracle import SIZES, check, model_of, random_feeds

GROUPED = "float[N,4,M,8] q, float[N,2,M,8] k, float[N,2,K,8] past, float[N,4,M,M] bias"


def test_attention_and_rotation_at_symbolic_sizes():
    check(
        23,
        f"{GROUPED}, float[N,M,4] c",
        """y1, y2, y3 = Attention<softcap=3.0>(q, k, k, , past, past)
        y4 = Attention<is_causal=1>(q, k, k, bias)
        y5 = RotaryEmbedding(q, c, c)  y6 = RotaryEmbedding<interleaved=1>(q, c, c)""",
    )


def test_flex_attention_modifies_scores_and_probabilities_at_symbolic_sizes():
    model = model_of(
        23,
        GROUPED,
        """y = ai.onnx.preview.FlexAttention<
            score_mod = g (s) => (t) { t = Add(s, bias) }, prob_mod = g (p) => (r) { r = Mul(p, p) }
        >(q, k, k)""",
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.preview", 1))
    with tensmith.compile(model) as program:
        for sizes in SIZES:
            feeds = random_feeds(model, sizes)
            k = feeds["k"].repeat(2, axis=1)
            powers = np.exp(feeds["q"] @ k.swapaxes(2, 3) / 8**0.5 + feeds["bias"])
            assert_same(program.run(feeds), [(powers / powers.sum(3, keepdims=True)) ** 2 @ k])


def test_masked_attention_on_shared_heads_is_one_kernel():
    graph = imported(model_of(23, GROUPED, "y = Attention<is_causal=1, softcap=3.0>(q, k, k, bias)"))
    backend = backend_for(host_target())
    graph = optimise(graph, backend, Observer())
    groups = fuse(graph, find_weights(graph), backend.patterns())
    assert [group.scores is not None for group in groups if group.stages] == [True]
