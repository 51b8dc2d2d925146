from tensmith.backends import backend_for
from tensmith.base.host import host_target
from tensmith.compiler.fusion.fuse import fuse
from tensmith.compiler.observer import Observer
from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.compiler.pipeline import optimise
from tests.frontend.onnx.models import imported
from tests.frontend.onnx.operators.oracle import check, model_of

GROUPED = "float[N,4,M,8] q, float[N,2,M,8] k, float[N,2,K,8] past, float[N,4,M,M] bias"


def test_attention_and_rotation_at_symbolic_sizes():
    check(
        23,
        f"{GROUPED}, float[N,M,4] c",
        """y1, y2, y3 = Attention<softcap=3.0>(q, k, k, , past, past)
        y4 = Attention<is_causal=1>(q, k, k, bias)
        y5 = RotaryEmbedding(q, c, c)  y6 = RotaryEmbedding<interleaved=1>(q, c, c)""",
    )


def test_masked_attention_on_shared_heads_is_one_kernel():
    graph = imported(model_of(23, GROUPED, "y = Attention<is_causal=1, softcap=3.0>(q, k, k, bias)"))
    backend = backend_for(host_target())
    graph = optimise(graph, backend, Observer())
    groups = fuse(graph, find_weights(graph), backend.patterns())
    assert [group.scores is not None for group in groups if group.stages] == [True]
