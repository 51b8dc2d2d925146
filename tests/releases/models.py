"""The models behind the samples.

A sample holds what a release made of one of these, so add models freely but never change one.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx

from tensmith import lang


def normal(*shape, dtype=np.float32):
    """NumPy promises that `RandomState` gives the same numbers in every version."""
    return (np.random.RandomState(sum(shape)).standard_normal(shape) / 4).astype(dtype)


def integers(*shape, limit=127, dtype=np.int8):
    lowest = max(-limit, np.iinfo(dtype).min)
    return np.random.RandomState(sum(shape)).randint(lowest, limit + 1, shape).astype(dtype)


def parse(graph, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]> {graph}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


QUANTISATION = {"step": np.float32(1 / 64), "zero": np.uint8(120), "fine": np.float32(1 / 512)}


@dataclass(frozen=True)
class Compiled:
    """A model that is kept as an artifact, and some inputs for it."""

    source: onnx.ModelProto
    feeds: list[dict]
    donate: tuple[str, ...] = ()


COMPILED = {
    "loop": Compiled(
        parse(
            """g (int64 count, float[4] x) => (float[4] y, float[steps, 4] history) {
                [repeat] y, history = Loop(count, , x) <body = step (int64 i, bool go, float[4] old)
                        => (bool more, float[4] new, float[4] seen) {
                    [grow] new = Mul(old, rate)
                    [total] total = ReduceSum<keepdims = 0>(new)
                    more = Less(total, limit)
                    seen = Identity(old)
                }>
            }""",
            rate=np.float32([1.5, 2, 0.5, 1]),
            limit=np.float32(100),
        ),
        [{"count": np.array(count), "x": np.float32([1, 2, 3, 4])} for count in (1, 3, 50)],
    ),
    "int8": Compiled(
        parse(
            """g (float[1, 8, 4, 4] x) => (float[1, 8] y) {
                xq = QuantizeLinear(x, step, zero)
                xd = DequantizeLinear(xq, step, zero)
                filters = DequantizeLinear(f, fine)
                [conv] c = Conv<pads = [1, 1, 1, 1]>(xd, filters)
                cq = QuantizeLinear(c, step, zero)
                cd = DequantizeLinear(cq, step, zero)
                flat = Flatten(cd)
                matrix = DequantizeLinear(w, fine)
                [dense] y = MatMul(flat, matrix)
            }""",
            f=integers(16, 8, 3, 3),
            w=integers(256, 8),
            **QUANTISATION,
        ),
        [{"x": normal(1, 8, 4, 4)}],
    ),
    "donation": Compiled(
        parse(
            """g (float[capacity, 4] cache, int64[n, 1] places, float[n, 4] rows) => (float[capacity, 4] y) {
                [update] y = ScatterND(cache, places, rows)
            }"""
        ),
        [{"cache": normal(9, 4), "places": np.array([[7], [2]]), "rows": normal(2, 4)}],
        donate=("cache",),
    ),
    "attention": Compiled(
        parse(
            """g (int64[batch, length] ids, float[4] gain) => (float[batch, length, 4] y) {
                [embed] x = Gather(table, ids)
                [scale] q = Mul(x, gain)
                [attend] y = Attention<is_causal = 1, q_num_heads = 1, kv_num_heads = 1>(q, x, x)
            }""",
            table=4 * normal(11, 4),
            gain=np.float32([1, 2, 3, 4]),
        ),
        [
            {"ids": np.array([[3]])},
            {"ids": integers(2, 37, limit=10, dtype=np.int64)},
            {"ids": np.array([[1, 5, 10]]), "gain": normal(4)},
        ],
    ),
    # A model of its own, since the runner refuses one that gives a sequence.
    "sequence": Compiled(
        parse("g (float[n] x) => (seq(float[n]) both) { [flip] y = Neg(x)  both = SequenceConstruct(x, y) }"),
        [{"x": normal(5)}],
    ),
}


def summed_over_workers():
    """Its artifact calls the host's collectives by name."""
    x = lang.var("x", ("n",))
    return lang.function([x], lang.allreduce(2 * x))


@dataclass(frozen=True)
class Tunable:
    """A model that is kept as tuning records: one for each of `choices`, all for the same kernel."""

    source: onnx.ModelProto | lang.Expr
    choices: tuple[str, ...]
    options: dict = field(default_factory=lambda: {"target": "x86-64-v3"})


def dense(rows, body="y = MatMul(x, w)", depth=64, **weights):
    graph = f"g (float[{rows}, {depth}] x) => (float[{rows}, ?] y) {{ {body} }}"
    return parse(graph, **(weights or {"w": normal(depth, 48)}))


def image(shape, body, **weights):
    return parse(f"g (float[{shape}] x) => (float[?, ?, ?, ?] y) {{ {body} }}", **weights)


def conv(shape, filters, attributes=""):
    body = f"c = Conv<pads = [1, 1, 1, 1] {attributes}>(x, w, b)  y = Relu(c)"
    return image(shape, body, w=normal(*filters), b=normal(filters[0]))


def quantised(product):
    return f"""xq = QuantizeLinear(x, step, zero)  xd = DequantizeLinear(xq, step, zero)
        wd = DequantizeLinear(w, fine)  p = {product}(xd, wd)
        pq = QuantizeLinear(p, step, zero)  y = DequantizeLinear(pq, step, zero)"""


def quantised_conv(shape, filters, attributes="", limit=127):
    body = quantised(f"Conv<pads = [1, 1, 1, 1] {attributes}>")
    return image(shape, body, w=integers(*filters, limit=limit), **QUANTISATION)


def quantised_dense(limit=127):
    return dense(6, quantised("MatMul"), w=integers(64, 48, limit=limit), **QUANTISATION)


def four_bits(rows, accuracy):
    attributes = f"K = 64, N = 48, bits = 4, block_size = 32, accuracy_level = {accuracy}"
    codes = integers(48, 2, 16, limit=255, dtype=np.uint8)
    return dense(rows, f"y = com.microsoft.MatMulNBits<{attributes}>(x, w, s)", w=codes, s=normal(48, 2))


def tied():
    """The weight is also an embedding table, so how it is packed is part of the key."""
    ids, table = lang.var("ids", (6,), "int64"), lang.const(normal(48, 64, dtype=np.float16))
    return lang.function([ids], lang.linear(lang.take(table, ids, axis=0).astype("float32"), table))


def attention(queries, keys, body, mask=""):
    inputs = f"float[1, 2, {queries}, 8] q, float[1, 2, {keys}, 8] k, float[1, 2, {keys}, 8] v {mask}"
    return parse(f"g ({inputs}) => (float[1, 2, {queries}, 8] y) {{ {body} }}")


def scored(weigh):
    return f"t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  {weigh}  y = MatMul(p, v)"


CAUSAL = "y = Attention<is_causal = 1>(q, k, v)"
# The operators that are fused after a product are part of its key.
EPILOGUE = """p = Gemm(x, w, b)  a = Gelu(p)  s = Sigmoid(a)  m = Mul(a, s)  t = Tanh(m)  d = Div(t, s)
    e = Exp(d)  r = Sqrt(e)  n = Neg(r)  l = LeakyRelu(n)  h = HardSwish(l)  y = Sub(h, p)"""

TUNABLE = {
    "gemm": Tunable(dense(24, w=normal(64, 1024)), ("tile", "band share")),
    "gemm-symbolic": Tunable(dense("n"), ("tile",)),
    "gemm-epilogue": Tunable(dense(6, EPILOGUE, w=normal(64, 48), b=normal(48)), ("tile",)),
    "gemm-bf16": Tunable(dense(6), ("tile",), {"target": "x86-64:sapphirerapids", "precision": "bf16"}),
    "conv": Tunable(conv("1, 16, 8, 8", (256, 16, 3, 3), ", strides = [2, 2]"), ("tile", "band share")),
    "conv-symbolic": Tunable(conv("n, 16, h, w", (16, 16, 3, 3), ", strides = [2, 2]"), ("tile",)),
    "winograd": Tunable(conv("1, 64, 24, 24", (64, 64, 3, 3)), ("algorithm", "tile", "block tiles")),
    "depthwise": Tunable(conv("1, 8, 4, 16", (8, 1, 3, 3), ", group = 8"), ("pixels",)),
    "few-filters": Tunable(conv("1, 8, 4, 16", (4, 8, 3, 3)), ("pixels",)),
    "int8-conv": Tunable(quantised_conv("1, 16, 4, 4", (16, 16, 3, 3)), ("tile",)),
    "int8-winograd": Tunable(quantised_conv("1, 64, 24, 24", (64, 64, 3, 3)), ("algorithm",)),
    # Each of these four multiplies with another instruction, which is part of the key.
    "int8-gemm": Tunable(quantised_dense(), ("tile",)),
    "int8-gemm-small-weights": Tunable(quantised_dense(limit=7), ("tile",)),
    "int8-gemm-vnni": Tunable(quantised_dense(), ("tile",), {"target": "x86-64:icelake-server"}),
    "int8-gemm-arm": Tunable(quantised_dense(), ("tile",), {"target": "aarch64:neoverse-n1"}),
    "int4": Tunable(four_bits(240, accuracy=0), ("tile rows", "block tiles")),
    "int4-rounded": Tunable(four_bits(240, accuracy=4), ("block tiles",)),
    "float16-symbolic": Tunable(
        dense("n", "f = Cast<to = 1>(w)  y = MatMul(x, f)", w=normal(64, 480, dtype=np.float16)),
        ("tile rows", "block tiles"),
    ),
    "int8-weights": Tunable(
        dense(6, "f = DequantizeLinear(w, s)  y = MatMul(x, f)", w=integers(64, 480), s=normal(480)),
        ("tile rows",),
    ),
    "tied": Tunable(tied(), ("tile rows",)),
    "attention-causal": Tunable(attention(24, 600, CAUSAL), ("tile", "block keys")),
    "attention-causal-symbolic": Tunable(attention("n", "m", CAUSAL), ("streamed keys",)),
    "attention-one-query": Tunable(attention(1, 200, "y = Attention(q, k, v)"), ("streamed keys",)),
    "attention-additive-mask": Tunable(
        attention(24, 600, scored("m = Add(s, mask)  p = Softmax(m)"), ", float[1, 1, 24, 600] mask"),
        ("block keys",),
    ),
    "attention-no-softmax": Tunable(attention(96, 48, scored("p = LogSoftmax(s)")), ("tile", "strip tiles")),
}
