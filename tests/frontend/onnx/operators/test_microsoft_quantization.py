import numpy as np
import pytest

from tests.frontend.onnx.operators.oracle import check

MS = "com.microsoft"
TWO = ({"N": 2, "M": 5, "K": 3}, {"N": 1, "M": 1, "K": 6})
SCALES = "float s = {0.313}, float t = {0.1713}, float u = {0.00411}"


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_pooling_softmax_and_selection_between_quantised_tensors(dtype):
    pool = f"{MS}.QLinearAveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]"
    check(
        17,
        f"{dtype}[1,4,6,5] a, {dtype}[5] b, bool[6,1] c",
        f"""y1 = {pool}>(a, s, z, t, z)  y2 = {pool}, count_include_pad=1, channels_last=1>(a, s, z, t, z)
        y3 = {pool}, ceil_mode=1>(a, s, z, t, z)
        y4 = {pool}, ceil_mode=1, count_include_pad=1>(a, s, z, t, z)
        y5 = {MS}.QLinearSoftmax<opset=13, axis=1>(a, t, z, u, low)
        y6 = {MS}.QLinearSoftmax<opset=12, axis=2>(a, s, z, u, low)
        y7 = {MS}.QLinearSoftmax<opset=12>(a, s, z, u, low)
        y8 = {MS}.QLinearWhere(c, a, s, z, b, t, z, t, z)
        y9 = {MS}.NhwcMaxPool<kernel_shape=[2,2], pads=[1,0,0,1]>(a)""",
        f"{SCALES}, {dtype} z = {{5}}, {dtype} low = {{{np.iinfo(dtype).min}}}",
    )


def test_a_convolution_with_channels_last_and_a_product_of_16_bits():
    check(
        17,
        "uint8[1,5,4,3] x, int8[2,3,2,2] w, int32[2] b, int16[3,4] m, int16[4,2] n",
        f"""y1 = {MS}.QLinearConv<channels_last=1>(x, s, z, w, t, none, s, z, b)
        y2 = {MS}.MatMulInteger16(m, n)""",
        f"{SCALES}, uint8 z = {{5}}, int8 none = {{0}}",
    )


def test_quantised_attention():
    check(
        17,
        "uint8[N,M,4] x, int8[4,12] w, float[12] b, float[12] ps, int8[12] i, int32[N,M] mask,"
        "float[2,N,2,K,2] past",
        f"""y1 = {MS}.QAttention<num_heads=2>(x, w, b, u, ps, mask, z, i)
        y2, y3 = {MS}.QAttention<num_heads=2, unidirectional=1, scale=0.3>(x, w, b, t, t, , , , past)""",
        f"{SCALES}, uint8 z = {{5}}",
        sizes=TWO,
        given=lambda N, M, K: {"mask": np.tri(N, M, 1, dtype=np.int32)},
    )


def test_quantised_embeddings():
    embed = f"{MS}.QEmbedLayerNormalization"
    check(
        17,
        "int32[N,M] ids, int32[N,M] mask, uint8[9,4] w, uint8[7,4] p, uint8[4] g, uint8[4] b",
        f"""y1, y2 = {embed}(ids, mask, w, p, p, g, b, mask, s, t, u, t, s, z, o, z, o, z)
        y3, y4 = {embed}(ids, , w, p, , g, b, , s, t, , t, s, z, o, , o, z)""",
        f"{SCALES}, uint8 z = {{5}}, uint8 o = {{1}}",
        sizes=TWO,
        given=lambda N, M, K: {
            "ids": np.arange(N * M, dtype=np.int32).reshape(N, M) % 9,
            "mask": np.tri(N, M, 2, dtype=np.int32),
        },
    )


@pytest.mark.parametrize(
    ("dtype", "sides", "per_gate", "options"),
    [
        (np.int8, 2, True, 'direction="bidirectional", clip=2.0'),
        (np.uint8, 1, False, 'activations=["HardSigmoid", "Tanh", "Softsign"], input_forget=1'),
    ],
)
def test_an_lstm_that_quantises_its_input_and_its_state(dtype, sides, per_gate, options):
    random, shape = np.random.default_rng(0), (sides, 12) if per_gate else (sides,)
    middle = 128 * (dtype is np.uint8)
    constants = {
        "w": random.integers(middle - 60, middle + 60, (sides, 5, 12)).astype(dtype),
        "r": random.integers(middle - 60, middle + 60, (sides, 3, 12)).astype(dtype),
        "ws": random.uniform(0.005, 0.01, shape).astype(np.float32),
        "rs": random.uniform(0.005, 0.01, shape).astype(np.float32),
        "z": np.full(shape, middle, dtype),
    }
    check(
        17,
        f"float[M,N,5] x, float[{sides},24] b, float[{sides},N,3] h, float[{sides},N,3] c,float[{sides},9] v",
        f"""y1, y2, y3 = {MS}.DynamicQuantizeLSTM<hidden_size=3, {options}>
            (x, w, r, b, , h, c, v, ws, z, rs, z)""",
        sizes=TWO,
        given=lambda **_: constants,
    )
