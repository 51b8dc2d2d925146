"""Seeded models, put through ONNX Runtime's quantisers and optimisers, give its answers.

`make test` takes a few of them, and `make conformance` all.
"""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import tensmith
from tests.frontend.onnx.models import parse

LEVELS = onnxruntime.GraphOptimizationLevel


def seeded(graph, opset, **shapes):
    model, random = parse(graph, opset, ir_version=8), np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.standard_normal(shape, np.float32) / 3
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    for position, node in enumerate(model.graph.node):
        node.name = f"node{position}"
    return model


def conv_net():
    graph = """(float[2,3,8,8] x) => (float[2,5] y) <float low = {0}, float high = {6}> {
        a = Conv<pads=[1,1,1,1]>(x, w1, b1)  b = Clip(a, low, high)
        c = Conv<pads=[1,1,1,1], group=4>(b, w2)  d = LeakyRelu<alpha=0.1>(c)
        e = Add(d, b)  f = Sigmoid(e)  g = Mul(e, f)
        h = AveragePool<kernel_shape=[3,3], strides=[2,2]>(g)
        i = MaxPool<kernel_shape=[3,3], strides=[2,2]>(g)
        j = Concat<axis=1>(h, i)  k = GlobalAveragePool(j)  l = Flatten(k)  y = Gemm<transB=1>(l, w3, b3)
    }"""
    return seeded(graph, 17, w1=(4, 3, 3, 3), b1=4, w2=(4, 1, 3, 3), w3=(5, 8), b3=5)


def perceptron():
    graph = """(float[3,32] x) => (float[3,5] y) {
        a = Gemm(x, w1, b1)  b = Elu<alpha=0.5>(a)
        c = MatMul(b, w2)  d = Sigmoid(c)  e = Mul(c, d)  f = MatMul(b, w3)  g = Mul(e, f)
        h = MatMul(g, w4)  i = Add(h, b4)  y = Softmax(i)
    }"""
    return seeded(graph, 21, w1=(32, 16), b1=16, w2=(16, 16), w3=(16, 16), w4=(16, 5), b4=5)


def tagger():
    graph = """(float[4,2,6] x) => (float[4,2,2,3] y) {
        h = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, b)  y = MatMul(h, out)
    }"""
    return seeded(graph, 13, w=(2, 16, 6), r=(2, 16, 4), b=(2, 32), out=(4, 3))


def encoder():
    """One layer of BERT, spelt as PyTorch exported it before layer normalisation and GELU were operators."""

    def norm(x, y):
        return f"""{y}m = ReduceMean<axes=[-1]>({x})  {y}d = Sub({x}, {y}m)  {y}p = Pow({y}d, two)
            {y}v = ReduceMean<axes=[-1]>({y}p)  {y}e = Add({y}v, tiny)  {y}s = Sqrt({y}e)
            {y}n = Div({y}d, {y}s)  {y}g = Mul({y}n, gamma)  {y} = Add({y}g, beta)"""

    def dense(x, y):
        return f"{y}p = MatMul({x}, w{y})  {y} = Add({y}p, b{y})"

    def heads(y, order):
        return f"{dense('h', y)}  {y}r = Reshape({y}, split)  {y}t = Transpose<perm={order}>({y}r)"

    graph = f"""(int64[2,5] input_ids, int64[2,5] segment_ids, int64[2,5] mask) => (float[2,5,16] y)
    <float two = {{2}}, float one = {{1}}, float half = {{0.5}}, float root = {{1.4142135}},
     float tiny = {{0.00001}}, float width = {{2.828427}}, float hide = {{-10000}}, int64[1] first = {{1}},
     int64[1] second = {{2}}, int64[4] split = {{0,0,2,8}}, int64[3] join = {{0,0,16}},
     int64[1,5] places = {{0,1,2,3,4}}> {{
        e1 = Gather(words, input_ids)  e2 = Gather(positions, places)  e3 = Gather(segments, segment_ids)
        e4 = Add(e1, e2)  e5 = Add(e4, e3)  {norm("e5", "h")}
        m1 = Unsqueeze(mask, first)  m2 = Unsqueeze(m1, second)  m3 = Cast<to=1>(m2)
        m4 = Sub(one, m3)  m5 = Mul(m4, hide)
        {heads("q", [0, 2, 1, 3])}  {heads("k", [0, 2, 3, 1])}  {heads("v", [0, 2, 1, 3])}
        s1 = MatMul(qt, kt)  s2 = Div(s1, width)  s3 = Add(s2, m5)  s4 = Softmax<axis=3>(s3)
        c1 = MatMul(s4, vt)  c2 = Transpose<perm=[0,2,1,3]>(c1)  c3 = Reshape(c2, join)
        {dense("c3", "o")}  r1 = Add(o, h)  {norm("r1", "n")}  {dense("n", "u")}
        g1 = Div(u, root)  g2 = Erf(g1)  g3 = Add(g2, one)  g4 = Mul(u, g3)  g5 = Mul(g4, half)
        {dense("g5", "d")}  r2 = Add(d, n)  {norm("r2", "y")}
    }}"""
    layers = {f"w{name}": (16, 16) for name in "qkvoud"} | {f"b{name}": 16 for name in "qkvoud"}
    return seeded(graph, 14, words=(9, 16), positions=(5, 16), segments=(2, 16), gamma=16, beta=16, **layers)


def sample(model, seed):
    random, feeds = np.random.default_rng(seed), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [size.dim_value for size in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind == "f":
            feeds[value.name] = random.standard_normal(shape, dtype)
        elif value.name == "mask":
            feeds[value.name] = np.tri(*shape, 3, dtype)
        else:
            feeds[value.name] = random.integers(
                9 if value.name == "input_ids" else 2, size=shape, dtype=dtype
            )
    return feeds


def session(source, level, saved=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(saved)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(source, options)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, model):
        self.feeds = (sample(model, seed) for seed in range(8))

    def get_next(self):
        return next(self.feeds, None)


FLOAT_BY_DEFAULT = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # ONNX cannot infer past a fused operator


# Each tool rewrites a file. Weights of 7 bits keep ONNX Runtime's sums from saturating on AVX2.
def dynamic(**options):
    return lambda source, target: quantization.quantize_dynamic(
        source, target, reduce_range=True, extra_options=dict(FLOAT_BY_DEFAULT), **options
    )


def static(form, dtype, per_channel=False):
    return lambda source, target: quantization.quantize_static(
        source,
        target,
        Samples(onnx.load(source)),
        form,
        per_channel=per_channel,
        reduce_range=True,
        activation_type=dtype,
        weight_type=dtype,
        extra_options=dict(FLOAT_BY_DEFAULT),
    )


def few_bits(**options):
    def tool(source, target):
        module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
        model = onnx.version_converter.convert_version(onnx.load(source), 21)  # which has int4
        quantizer = module.MatMulNBitsQuantizer(model, block_size=16, **options)
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return tool


def bitsandbytes(source, target):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 16)
    quantizer.process()
    onnx.save(quantizer.model.model, target)


def transformers(source, target):
    optimizer = pytest.importorskip("onnxruntime.transformers.optimizer")
    optimizer.optimize_model(str(source), "bert", 2, 16, opt_level=0).save_model_to_file(str(target))


TOOLS = {
    "basic": lambda source, target: session(source, LEVELS.ORT_ENABLE_BASIC, target),
    "extended": lambda source, target: session(source, LEVELS.ORT_ENABLE_EXTENDED, target),
    "transformers": transformers,
    "dynamic": dynamic(),
    "dynamic_channels": dynamic(per_channel=True),
    "dynamic_uint8": dynamic(weight_type=QuantType.QUInt8),
    "operators_uint8": static(QuantFormat.QOperator, QuantType.QUInt8),
    "operators_int8": static(QuantFormat.QOperator, QuantType.QInt8, per_channel=True),
    "qdq_uint8": static(QuantFormat.QDQ, QuantType.QUInt8),
    "qdq_int8": static(QuantFormat.QDQ, QuantType.QInt8, per_channel=True),
    "nbits": few_bits(op_types_to_quantize=("MatMul", "Gather")),
    "nbits_qdq": few_bits(is_symmetric=True, quant_format=QuantFormat.QDQ),
    "bitsandbytes": bitsandbytes,
}

# A model, the tools that it goes through in turn, and operators that they must have written.
QUICK = [
    (conv_net, "extended", "FusedConv QuickGelu"),
    (conv_net, "operators_uint8", "QLinearAveragePool QLinearConcat QGemm"),
    (tagger, "dynamic", "DynamicQuantizeLSTM"),
    (perceptron, "extended", "FusedGemm"),
]
FURTHER = [
    (encoder, "extended", "SkipLayerNormalization FusedMatMul Gelu"),
    (perceptron, "operators_uint8", "QLinearSoftmax"),
    (perceptron, "nbits", "MatMulNBits"),
    (perceptron, "nbits_qdq", "DequantizeLinear"),
    (perceptron, "nbits_qdq extended", "MatMulNBits"),
    (perceptron, "bitsandbytes", "MatMulBnb4"),
    (encoder, "nbits", "MatMulNBits GatherBlockQuantized"),
    (encoder, "transformers", "Attention EmbedLayerNormalization SkipLayerNormalization BiasGelu"),
    (encoder, "transformers dynamic", "QAttention QEmbedLayerNormalization"),
    (encoder, "transformers dynamic_channels extended", "QAttention DynamicQuantizeMatMul"),
]
EVERY_MODEL = [
    *("basic", "extended", "dynamic", "dynamic_channels", "dynamic_uint8 extended"),
    *(
        "operators_uint8",
        "operators_int8",
        "qdq_uint8",
        "qdq_int8",
        "qdq_uint8 extended",
        "qdq_int8 extended",
    ),
]
FURTHER += [
    (build, tools, "")
    for build in (conv_net, perceptron, tagger, encoder)
    for tools in EVERY_MODEL
    if (build, tools) not in [case[:2] for case in QUICK + FURTHER]
]
CASES = QUICK + FURTHER if os.environ.get("TENSMITH_CONFORMANCE") == "all" else QUICK


@pytest.mark.parametrize(("build", "tools", "written"), CASES)
def test_a_rewritten_model_gives_onnx_runtimes_answers(build, tools, written, tmp_path):
    path = tmp_path / "float.onnx"
    onnx.save(build(), path)
    for name in tools.split():
        source, path = path, tmp_path / f"{name}.onnx"
        TOOLS[name](source, path)
    model = onnx.load(path)
    assert set(written.split()) <= {node.op_type for node in model.graph.node}
    feeds = sample(model, 0)
    (expected,) = session(path, LEVELS.ORT_DISABLE_ALL).run(None, feeds)
    with tensmith.compile(path) as program:
        np.testing.assert_allclose(program.run(feeds)[0], expected, rtol=1e-4, atol=1e-5, strict=True)
