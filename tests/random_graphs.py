"""Seeded random ONNX graphs. ONNX Runtime runs each node as it is drawn, to vet it and as the oracle."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

AWKWARD = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 33)
BINDINGS = ({"b": 2, "s": 13}, {"b": 1, "s": 1}, {"b": 3, "s": 18})


def _model(nodes, inputs, outputs, initializers):
    graph = helper.make_graph(
        nodes, "random", inputs, [helper.make_empty_tensor_value_info(y) for y in outputs], initializers
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)


def _run(model, cases):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [session.run(None, feeds)[0] for feeds in cases]


class RejectedError(Exception):
    """The drawn node is invalid at some size, or its result is too large or too wild to compare."""


class RandomGraph:
    def __init__(self, seed, steps=12):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], [], {}
        self.values = {}  # each name's array under each binding
        sizes = [*AWKWARD, *["b", "s"] * (2 * (seed % 3))]
        self.live = [self.input([self.pick(sizes) for _ in range(self.rng.integers(2, 5))])]
        for _ in range(10 * steps):
            x = self.live[-1] if self.rng.random() < 0.75 else self.pick(self.live)
            count = len(self.nodes)
            try:
                self.live.append(self.pick(STEPS)(self, x))
            except RejectedError:
                del self.nodes[count:]
            if len(self.live) > steps:
                break
        used = {name for node in self.nodes for name in node.input}
        extra = self.pick(self.live)
        self.outputs = [name for name in self.live[1:] if name not in used or name == extra]
        self.model = _model(self.nodes, self.inputs, self.outputs, self.initializers.values())

    def cases(self):
        """The feeds and the expected outputs under each binding."""
        for number in range(len(BINDINGS)):
            feeds = {info.name: self.values[info.name][number] for info in self.inputs}
            yield feeds, [self.values[name][number] for name in self.outputs]

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, name):
        """None stands for a size that differs between bindings."""
        return [
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(v.shape for v in self.values[name]))
        ]

    def axis(self, name):
        return int(self.rng.integers(self.values[name][0].ndim))

    def input(self, shape):
        name = f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        shapes = ([binding.get(size, size) for size in shape] for binding in BINDINGS)
        self.values[name] = [self.rng.standard_normal(each).astype(np.float32) for each in shapes]
        return name

    def constant(self, value, dtype=np.int64):
        name = f"c{len(self.initializers)}"
        self.initializers[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def weight(self, shape, scale=1.0):
        """A constant, or now and then an input."""
        if None in shape:
            raise RejectedError
        if scale == 1 and self.rng.random() < 0.2:
            return self.input(shape)
        return self.constant(self.rng.standard_normal(shape) * scale, np.float32)

    def node(self, kind, *inputs, outputs=1, **attributes):
        """The name of its first output."""
        name = f"v{len(self.values)}"
        node = helper.make_node(kind, inputs, [name + "'" * n for n in range(outputs)], **attributes)
        fed = [x for x in dict.fromkeys(inputs) if x in self.values]
        types = (helper.np_dtype_to_tensor_dtype(self.values[x][0].dtype) for x in fed)
        infos = [helper.make_tensor_value_info(x, dtype, None) for x, dtype in zip(fed, types)]
        model = _model(
            [node], infos, [name], [self.initializers[x] for x in set(inputs) if x in self.initializers]
        )
        try:
            results = _run(
                model, [{x: self.values[x][number] for x in fed} for number in range(len(BINDINGS))]
            )
        except Exception as error:
            raise RejectedError from error
        if not all(0 < y.size < 200_000 and 0 < y.ndim < 6 and np.abs(y).max() < 5000 for y in results):
            raise RejectedError
        self.values[name] = results
        self.nodes.append(node)
        return name


def unary(g, x):
    return g.node(
        g.pick(
            ["Relu", "Tanh", "Sigmoid", "Erf", "Neg", "Abs", "Gelu", "Identity", "HardSwish", "Atan", "Mish"]
        ),
        x,
    )


def binary(g, x):
    shape = [size if size and g.rng.random() < 0.6 else 1 for size in g.shape(x)][g.axis(x) :]
    other = g.pick(g.live) if g.rng.random() < 0.6 else g.weight(shape)
    return g.node(g.pick(["Add", "Sub", "Mul", "Max", "Min"]), *g.pick([(x, other), (other, x)]))


def select(g, x):
    # Only an input is compared, since rounding could flip a computed value's sign.
    return g.node("Where", g.node("Less", g.live[0], g.constant(0, np.float32)), x, g.pick(g.live))


def transpose(g, x):
    return g.node("Transpose", x, perm=g.rng.permutation(len(g.shape(x))).tolist())


def reshape(g, x):
    axis, shape = g.axis(x), g.node("Shape", x)
    before, after = (
        g.node("Slice", shape, g.constant([a]), g.constant([b])) for a, b in ((0, max(axis, 1)), (-1, 9))
    )
    middle = g.constant(g.pick([[-1], [-1, 2], [3, -1], [1, -1]]))
    return g.node("Reshape", x, g.node("Concat", *g.pick([(before, middle), (middle, after)]), axis=0))


def slice_(g, x):
    start, end, step = g.pick(
        [(0, 5, 1), (1, 2**62, 1), (0, 99, 2), (-3, 99, 1), (-1, -(2**62), -1), (7, -9, -2)]
    )
    return g.node("Slice", x, *(g.constant([value]) for value in (start, end, g.axis(x), step)))


def concat(g, x):
    return g.node("Concat", x, g.pick(g.live), *g.pick([(), (x,)]), axis=g.axis(x))


def pad(g, x):
    amounts = g.rng.integers(0, 3, 2 * len(g.shape(x))) * (g.rng.random(2 * len(g.shape(x))) < 0.5)
    return g.node("Pad", x, g.constant(amounts), g.constant(g.pick([0, 1.5]), np.float32))


def gather(g, x):
    axis = g.axis(x)
    size = g.shape(x)[axis] or 1
    return g.node("Gather", x, g.constant(g.rng.integers(-size, size, g.pick([(), (3,), (2, 9)]))), axis=axis)


def reduce(g, x):
    axes = g.constant(sorted({g.axis(x), g.axis(x)}))
    reduced = g.node(g.pick(["ReduceMean", "ReduceMax", "ReduceSum"]), x, axes, keepdims=g.pick([0, 1, 1]))
    return g.node("Sub", x, reduced) if g.rng.random() < 0.4 else reduced


def normalise(g, x):
    axis = g.pick([-1, -1, g.axis(x)])
    if g.rng.random() < 0.5:
        return g.node(g.pick(["Softmax", "LogSoftmax"]), x, axis=axis)
    shape = g.shape(x)[axis:]
    return g.node("LayerNormalization", x, g.weight(shape), g.weight(shape), axis=axis, epsilon=0.1)


def matmul(g, x):
    if g.rng.random() < 0.3:
        return g.node("MatMul", x, g.pick(g.live))
    depth = g.shape(x)[-1]
    return g.node("MatMul", x, g.weight([depth, g.pick(AWKWARD)], g.pick([1, 0.3, 0.3])))


def attention(g, x):
    rank = len(g.shape(x))
    keys = g.node(
        "Transpose", g.node("Tanh", g.pick([x, g.pick(g.live)])), perm=[*range(rank - 2), rank - 1, rank - 2]
    )
    return g.node("MatMul", g.node("Softmax", g.node("MatMul", g.node("Sigmoid", x), keys), axis=-1), x)


def _window(g, x):
    count = len(g.shape(x)) - 2
    if count < 1 or g.shape(x)[1] is None:
        raise RejectedError
    taps = g.rng.integers(1, 4, count).tolist()
    pads = [g.pick([size // 2, size - 1]) for size in 2 * taps]
    return taps, {"pads": pads, "strides": g.rng.integers(1, 3, count).tolist()}


def conv(g, x):
    taps, attributes = _window(g, x)
    channels = g.shape(x)[1]
    groups = g.pick([1, 1, channels])
    filters = g.pick(AWKWARD) if groups == 1 else g.pick([1, 1, 2]) * channels
    y = g.node(
        "Conv",
        x,
        g.weight([filters, channels // groups, *taps], 0.2),
        g.weight([filters]),
        group=groups,
        **attributes,
    )
    if g.rng.random() < 0.5:
        return y
    variance = g.constant(g.rng.uniform(0.5, 2, filters), np.float32)
    return g.node("BatchNormalization", y, *(g.weight([filters]) for _ in range(3)), variance)


def pool(g, x):
    taps, attributes = _window(g, x)
    return g.node(g.pick(["MaxPool", "AveragePool"]), x, kernel_shape=taps, **attributes)


def conv_transpose(g, x):
    taps, attributes = _window(g, x)
    channels = g.shape(x)[1]
    groups, attributes["pads"] = g.pick([1, 1, channels]), [amount // 2 for amount in attributes["pads"]]
    weights = g.weight([channels, g.pick(AWKWARD[:6]), *taps], 0.2)
    return g.node(
        "ConvTranspose", x, weights, group=groups, dilations=[g.pick([1, 1, 2]) for _ in taps], **attributes
    )


def resize(g, x):
    rank, mode = len(g.shape(x)), g.pick(["nearest", "linear", "cubic"])
    scales = g.constant(
        [1] * (rank - 2) + [g.pick([0.5, 1.5, 2, 3]) for _ in range(min(rank, 2))], np.float32
    )
    mapping = g.pick(["half_pixel", "asymmetric", "align_corners"])
    if mode == "nearest":  # a tie between two pixels would hang on ONNX Runtime's float32 rounding
        return g.node(
            "Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
    return g.node("Resize", x, "", scales, mode=mode, coordinate_transformation_mode=mapping)


def warp(g, x):
    grid = g.weight([g.shape(x)[0], g.pick(AWKWARD), 3, 2], 0.8)
    return g.node("GridSample", x, grid, padding_mode=g.pick(["zeros", "border", "reflection"]))


def einsum(g, x):
    other = g.pick([x, g.pick(g.live)])
    left, right = ("".join(g.rng.permutation(list("abcde"[: len(g.shape(y))]))) for y in (x, other))
    right = g.pick([right, left[: len(right) - 1] + "z", left[: len(right) - 1] + "z"])
    labels = sorted(set(left + right))
    result = "".join(g.rng.permutation(labels)[: g.rng.integers(1, len(labels) + 1)])
    return g.node("Einsum", g.node("Tanh", x), other, equation=f"{left},{right}->{result}")


def accumulate(g, x):
    return g.node("CumSum", x, g.constant(g.axis(x)), exclusive=g.pick([0, 1]), reverse=g.pick([0, 1]))


def top(g, x):
    return g.node("TopK", x, g.constant([g.pick([1, 3])]), outputs=2, axis=g.axis(x), largest=g.pick([0, 1]))


def scatter(g, x):
    axis, shape = g.axis(x), [g.pick([1, size or 1]) for size in g.shape(x)]
    size, shape[axis] = g.shape(x)[axis] or 1, 5
    indices = g.constant(g.rng.integers(-size, size, shape))
    return g.node("ScatterElements", x, indices, g.weight(shape), axis=axis, reduction=g.pick(["add", "max"]))


def triangle(g, x):
    return g.node("Trilu", x, g.constant(g.pick([-1, 0, 2])), upper=g.pick([0, 1]))


def fused_attention(g, x):
    if len(g.shape(x)) != 4:
        raise RejectedError
    return g.node("Attention", g.node("Tanh", x), g.node("Sin", x), x, is_causal=g.pick([0, 1]))


def quantised(g, x):
    # Only an input is quantised, since rounding could carry a computed value to another level.
    scale, zero = g.constant(0.03, np.float32), g.constant(g.pick([0, 131]), np.uint8)
    codes = g.node("QuantizeLinear", g.live[0], scale, zero)
    if g.rng.random() < 0.5:
        return g.node("Add", x, g.node("DequantizeLinear", codes, scale, zero))
    weights = g.constant(g.rng.integers(-5, 6, (g.shape(codes)[-1] or 1, g.pick(AWKWARD))), np.int8)
    return g.node(
        "Mul", g.node("Cast", g.node("MatMulInteger", codes, weights, zero), to=TensorProto.FLOAT), scale
    )


STEPS = [unary, unary, binary, binary, binary, select, transpose, transpose, reshape, slice_, concat, pad]
STEPS += [gather, reduce, normalise, matmul, matmul, attention, conv, conv, pool]
STEPS += [
    conv_transpose,
    resize,
    warp,
    einsum,
    accumulate,
    top,
    scatter,
    triangle,
    fused_attention,
    quantised,
]
