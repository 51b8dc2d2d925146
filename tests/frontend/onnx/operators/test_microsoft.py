import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from tensmith.base.errors import ModelError, UnsupportedError
from tests.frontend.onnx.models import agrees, folded, imported
from tests.frontend.onnx.operators.oracle import check, model_of, random_feeds

MS = "com.microsoft"
TWO = ({"N": 2, "M": 5, "K": 3}, {"N": 1, "M": 1, "K": 6})


def test_activations_and_normalisations():
    check(
        17,
        "float[N,M,8] x, float[N,M,8] skip, float[8] g, float[8] b",
        f"""y1 = {MS}.Gelu(x)  y2 = {MS}.BiasGelu(x, b)  y3 = {MS}.FastGelu(x, b)  y4 = {MS}.QuickGelu(x)
        y5 = SimplifiedLayerNormalization<epsilon=0.1>(x, g)
        y6, m, v, y7 = {MS}.SkipLayerNormalization(x, skip, g, b, g)
        y8, n, w, y9 = {MS}.SkipSimplifiedLayerNormalization(x, skip, g, b)""",
        sizes=TWO,
    )


def test_embeddings():
    check(
        17,
        "int32[N,M] ids, int32[N,M] kinds, int32[N,M] mask, float[9,4] w, float[7,4] p, float[4] g",
        f"y1, y2, y3 = {MS}.EmbedLayerNormalization(ids, kinds, w, p, w, g, g, mask)",
        sizes=TWO,
        given=lambda N, M, K: {
            "ids": np.arange(N * M, dtype=np.int32).reshape(N, M) % 9,
            "kinds": np.eye(N, M, dtype=np.int32),
            "mask": np.tri(N, M, 2, dtype=np.int32),
        },
    )


def test_products():
    check(
        17,
        "float[N,2,M] a, float[2,M,K] b, int8[M,3] q, uint8[N,M] u, float[3] ps",
        f"""y1 = {MS}.FusedMatMul<alpha=0.5, transBatchA=1>(a, b)  y2 = {MS}.FusedMatMul<transA=1>(b, b)
        y3 = {MS}.DynamicQuantizeMatMul(a, q, ps, , ps)
        y4 = {MS}.MatMulIntegerToFloat(u, q, s, ps, z, , ps)""",
        "float s = {0.3}, uint8 z = {3}",
        sizes=TWO,
    )


@pytest.mark.parametrize(("bits", "zeros"), [(4, ""), (4, "packed"), (4, "real"), (8, "packed"), (2, "")])
def test_products_with_quantised_weights(bits, zeros):
    random = np.random.default_rng(0)
    constants = {
        "w": random.integers(256, size=(5, 3, 2 * bits), dtype=np.uint8),
        "packed": random.integers(256, size=(5, -(-3 * bits // 8)), dtype=np.uint8),
        "real": random.uniform(0, 15, (5, 3)).astype(np.float32),
        "s": random.uniform(0, 0.1, (5, 3)).astype(np.float32),
    }
    body = f"y = {MS}.MatMulNBits<K=41, N=5, block_size=16, bits={bits}>(a, w, s, {zeros}, , b)"
    check(17, "float[N,M,41] a, float[5] b", body, sizes=TWO, given=lambda **_: constants, atol=1e-4)


@pytest.mark.parametrize("block", [32, 128])
def test_products_that_may_round_their_input(block):
    random = np.random.default_rng(0)
    constants = {
        "w": random.integers(256, size=(21, 256 // block, block // 2), dtype=np.uint8),
        "s": random.uniform(0, 0.1, (21, 256 // block)).astype(np.float32),
    }

    def given(N, M, **_):  # rounding these loses nothing, whatever the bits and the blocks
        return {**constants, "a": random.integers(-1, 2, (N, M, 256)).astype(np.float32)}

    body = f"y = {MS}.MatMulNBits<K=256, N=21, block_size={block}, accuracy_level=4>(a, w, s)"
    check(17, "float[N,M,256] a", body, sizes=TWO, given=given, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "axes", "has_zeros"),
    [
        (np.uint8, 4, (5, 32), (0, 1), False),
        (np.uint8, 4, (5, 21), (0, 1), True),
        (np.uint8, 2, (5, 2, 12), (0, -1), True),
        (np.uint8, 8, (5, 40), (0, 1), False),
        (ml_dtypes.int4, 4, (5, 41), (0, 1), False),
        (ml_dtypes.uint4, 4, (5, 32), (0, 1), False),
        (ml_dtypes.int4, 4, (35, 5, 3), (1, 0), True),
        (ml_dtypes.uint4, 4, (5, 19, 3), (0, 1), True),
    ],
)
def test_lookups_in_a_table_of_few_bits(dtype, bits, shape, axes, has_zeros):
    random, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    per_element, blocks, points = limits.bits // bits, list(shape), list(shape)
    blocks[axes[1]] = -(-shape[axes[1]] * per_element // 16)
    points[axes[1]] = -(-blocks[axes[1]] // per_element)
    table, zeros = (random.integers(limits.min, limits.max + 1, x).astype(dtype) for x in (shape, points))
    scales = random.uniform(-1, 1, blocks).astype(np.float16 if bits == 8 else np.float32)
    constants = {"t": table, "s": scales, **({"z": zeros} if has_zeros else {})}

    def given(N, M, **_):
        return {**constants, "at": np.int32([4, -5, 5, 0, -6, 1, 2, 3, -1, 4])[: N * M].reshape(N, M)}

    attributes = f"bits={bits}, block_size=16, gather_axis={axes[0]}, quantize_axis={axes[1]}"
    body = f"y = {MS}.GatherBlockQuantized<{attributes}>(t, at, s{', z' * has_zeros})"
    check(21, "int32[N,M] at", body, sizes=TWO, given=given)


def test_attention_with_its_projection():
    check(
        17,
        "float[N,M,4] x, float[4,12] w, float[12] b, int32[N] ends, int32[N,M] mask, float[2,N,2,K,2] past,"
        "float[1,2,M,M] extra",
        f"""y1 = {MS}.Attention<num_heads=2>(x, w, b, ends)
        y2 = {MS}.Attention<num_heads=2, scale=0.3, qkv_hidden_sizes=[2,2,8]>(x, w, b, mask, , extra)
        y3, y4 = {MS}.Attention<num_heads=2, unidirectional=1>(x, w, b, , past)""",
        sizes=TWO,
        given=lambda N, M, K: {"ends": np.int32([M, 2][:N]), "mask": np.tri(N, M, 1, dtype=np.int32)},
    )


def test_multi_head_attention():
    check(
        17,
        "float[N,M,8] q, float[N,M,8] k, float[N,K,8] far, float[24] b, int32[N,K] mask, float[N,2,K,4] past",
        f"""y1 = {MS}.MultiHeadAttention<num_heads=2>(q, far, far, b, mask)
        y2 = {MS}.MultiHeadAttention<num_heads=2>(q, past, past)
        y3, y4, y5 = {MS}.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, q, b, , , past, past)""",
        sizes=TWO,
        given=lambda N, M, K: {"mask": np.tri(N, K, 1, dtype=np.int32)},
    )


def test_rotary_embedding():
    check(
        17,
        "float[N,M,16] x, float[N,2,M,8] heads, int64[N,M] places, float[12,4] c, float[12,4] s,"
        "float[12,2] t",
        f"""y1 = {MS}.RotaryEmbedding(x, places, c, s)
        y2 = {MS}.RotaryEmbedding<interleaved=1>(heads, at, c, s)
        y3 = {MS}.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, places, t, t)""",
        "int64[1] at = {3}",
        sizes=TWO,
        given=lambda N, M, K: {"places": np.arange(N * M).reshape(N, M)[::-1].copy()},
    )


@pytest.mark.parametrize(
    "options", ["do_rotary=1", "local_window_size=3, softcap=2.0, smooth_softmax=1, scale=0.2"]
)
def test_group_query_attention_on_a_prompt_a_continuation_and_uneven_sequences(options):
    check(
        17,
        "float[N,M,64] q, float[N,M,32] k, float[N,M,32] v, float[N,2,K,16] old_k, float[N,2,K,16] old_v,"
        "int32[N] last, float[16,8] c, float[16,8] s",
        f"""a = Shape<start=1, end=2>(q)  b = Shape<start=2, end=3>(old_k)
        n = Add(a, b)  total = Cast<to=6>(n)
        y1, y2, y3 = {MS}.GroupQueryAttention<num_heads=4, kv_num_heads=2, {options}>
            (q, k, v, old_k, old_v, last, total{", c, s" * ("rotary" in options)})""",
        sizes=({"N": 2, "M": 5, "K": 0}, {"N": 1, "M": 3, "K": 4}, {"N": 2, "M": 1, "K": 6}),
        given=lambda N, M, K: {"last": np.int32([M + K - 1, max(M + K - 3, M - 1)][:N])},
    )


def test_a_form_that_is_not_supported_is_named():
    model = model_of(
        17, "float[1,2,4] x, float[4,12] w", f"y = {MS}.Attention<num_heads=2, do_rotary=1>(x, w)"
    )
    with pytest.raises(UnsupportedError, match="do_rotary is not supported"):
        imported(model)


def test_operators_between_quantised_tensors():
    check(
        17,
        "uint8[2,3,5] a, uint8[2,3,5] b, uint8[4,5] m, int8[3,5] w",
        f"""y1 = {MS}.QLinearAdd(a, s, z, b, t, z, t, z)  y2 = {MS}.QLinearMul(a, s, z, b, t, z, s, z)
        y3 = {MS}.QLinearSigmoid(a, s, z, u, z)  y4 = {MS}.QLinearLeakyRelu<alpha=0.3>(a, s, z, t, z)
        y5 = {MS}.QLinearGlobalAveragePool(a, s, z, t, z)
        y6 = {MS}.QLinearConcat<axis=1>(t, z, a, s, z, b, t, z)
        y7 = {MS}.QGemm<transB=1, alpha=0.5>(m, s, z, w, ss, zs, bias, t, z)
        y8 = {MS}.DequantizeLinear(a, ss)  y9 = {MS}.QuantizeLinear(y8, t, z)""",
        """float s = {0.313}, float t = {0.171}, float u = {0.0041}, uint8 z = {5},
        float[3] ss = {0.51, 0.113, 0.29}, int8[3] zs = {0, 0, 0}, int32[3] bias = {100, -7, 0}""",
    )


GQA = f"{MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>"
GQA_INPUTS = (
    "float[N,M,32] q, float[N,L,16] k, float[N,L,16] v, float[N,1,K,16] old_k, float[N,1,K,16] old_v,"
    "int32[N] last, int32 total, float[16,8] c, float[16,8] s"
)


def test_group_query_attention_with_no_new_keys_reads_the_past_ones():
    cases = [(2, 4, 0, 4, 4), (2, 1, 0, 5, 5), (1, 2, 0, 7, 5), (1, 3, 3, 2, 5)]
    check(
        17,
        GQA_INPUTS,
        f"y1, y2, y3 = {GQA}(q, k, v, old_k, old_v, last, total, c, s)",
        sizes=[dict(zip("NMLKT", case)) for case in cases],
        given=lambda N, T, **_: {"last": np.int32([T - 1, T - 2][:N]), "total": np.array(T, np.int32)},
    )


def test_group_query_attention_counts_a_first_prompt_from_its_first_position():
    cases = [(2, 4, 4, 0, 4), (1, 3, 3, 2, 5), (2, 1, 1, 3, 4), (2, 1, 1, 0, 1)]
    check(
        17,
        f"{GQA_INPUTS}, int64[N,M] places",
        f"y1, y2, y3 = {GQA}(q, k, v, old_k, old_v, last, total, c, s, places)",
        sizes=[dict(zip("NMLKT", case)) for case in cases],
        given=lambda N, M, T, **_: {
            "last": np.int32([T - 1] * N),
            "total": np.array(T, np.int32),
            "places": np.int64([[5, 1, 0, 1], [9, 8, 7, 2]])[:N, :M].copy(),
        },
    )


def test_group_query_attention_with_packed_inputs_a_bias_and_sinks():
    check(
        17,
        "float[2,3,32] x, float[1,2,3,3] bias, float[2] sink",
        f"""y1, y2, y3 = {MS}.GroupQueryAttention<num_heads=2, kv_num_heads=1, causal=0>
            (x, , , , , last, total, , , , bias, sink)""",
        "int32[2] last = {2, 2}, int32 total = {3}",
    )


@pytest.mark.parametrize(
    ("fresh", "past", "extra", "error", "message"),
    [
        (1, 4, "", ModelError, "has 1 new keys, but takes none or 2"),
        (0, 3, "", ModelError, "has no new keys, and 3 past ones of 4"),
        (2, 2, ", , , , , , c, c", UnsupportedError, "q_norm_weight and k_norm_weight are not"),
        (2, 2, ", , , , , , , , last", UnsupportedError, "query_seqlens is not"),
    ],
)
def test_group_query_attention_names_what_it_cannot_do(fresh, past, extra, error, message):
    model = model_of(
        17,
        f"float[1,2,32] q, float[1,{fresh},16] k, float[1,1,{past},16] old, float[16,8] c",
        f"y = {GQA}(q, k, k, old, old, last, total, c, c{extra})",
        "int32[1] last = {3}, int32 total = {4}",
    )
    with pytest.raises(error, match=message):
        imported(model)


def test_attention_takes_every_form_of_mask():
    masks = {2: [3, 2], 4: [3, 2, 1, 0], 8: [3, 2, 0, 3, 6, 0, 3, 6]}
    check(
        17,
        "float[2,3,4] x, float[4,12] w, float[12] b, int32[K] mask, int32[2,3,3] i, int32[1,1] i1",
        f"""y1 = {MS}.Attention<num_heads=2>(x, w, b, mask)
        y2 = {MS}.Attention<num_heads=2, mask_filter_value=-2.0>(x, w, b, i)
        y3 = {MS}.Attention<num_heads=2>(x, w, b, i1)""",
        sizes=[{"K": count} for count in masks],
        given=lambda K: {"mask": np.int32(masks[K])},
    )


@pytest.mark.parametrize("shape", ["3", "3,2"])
def test_a_mask_that_does_not_fit_is_refused(shape):
    inputs = f"float[2,3,4] x, float[4,12] w, int32[{shape}] mask"
    with pytest.raises(ModelError, match=r"does not fit|must be"):
        imported(model_of(17, inputs, f"y = {MS}.Attention<num_heads=2>(x, w, , mask)"))


def test_multi_head_attention_gives_its_scores():
    model = model_of(
        17,
        "float[2,3,4] q, float[2,5,4] k, int32[2,5] i, float[2,1,3,5] bias",
        f"y1, y2, y3, y4 = {MS}.MultiHeadAttention<num_heads=2, mask_filter_value=-3.0>(q, k, k, , i, bias)",
    )
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT  # ONNX Runtime cannot infer it
    agrees(model, random_feeds(model, {}))


@pytest.mark.parametrize("zeros", ["", "real"])
def test_products_whose_columns_name_their_blocks(zeros):
    random = np.random.default_rng(0)
    constants = {
        "w": random.integers(256, size=(5, 4, 8), dtype=np.uint8),
        "real": random.uniform(0, 15, (5, 4)).astype(np.float32),
        "s": random.uniform(0, 0.1, (5, 4)).astype(np.float32),
        "g": random.permutation(64).astype(np.int32) // 16,
    }
    body = f"y = {MS}.MatMulNBits<K=64, N=5, block_size=16>(a, w, s, {zeros}, g)"
    check(17, "float[3,64] a", body, given=lambda **_: constants, atol=1e-4)


def test_named_blocks_keep_their_packed_zero_points():
    """ONNX Runtime 1.32 drops them, against its specification."""
    model = model_of(17, "float[32,32] a", f"y = {MS}.MatMulNBits<K=32, N=1, block_size=16>(a, w, s, z, g)")
    constants = {
        "w": np.full((1, 2, 8), 0x99, np.uint8),
        "s": np.float32([[1, 10]]),
        "z": np.uint8([[0x52]]),
        "g": np.int32([1, 0] * 16),
    }
    (y,) = folded(model, {"a": np.eye(32, dtype=np.float32), **constants})
    assert y.ravel().tolist() == [40, 7] * 16


def test_products_with_bitsandbytes_weights():
    constants = {"w": np.arange(53, dtype=np.uint8) * 37, "s": np.linspace(1, 2, 7, dtype=np.float32)}
    product = f"{MS}.MatMulBnb4<K=21, N=5, block_size=16,"
    body = f"y1 = {product} quant_type=0>(a, w, s)  y2 = {product} quant_type=1>(a, w, s)"
    check(17, "float[2,3,21] a", body, given=lambda **_: constants)


def test_layer_normalisation_before_it_was_standard():
    check(11, "float[3,8] x, float[8] g", "y = LayerNormalization<epsilon=0.01>(x, g, g)")
