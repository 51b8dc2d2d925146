"""A small model with fused groups, a shape chain and symbolic sizes."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

RNG = np.random.default_rng(0)
W = RNG.standard_normal((8, 16)).astype(np.float32)
FEEDS = {"x": RNG.standard_normal((2, 3, 8)).astype(np.float32)}


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def layer():
    text = """g(float[b, n, 8] x) => (float[m, 16] y) {
        [flatten] flat = Reshape(x, shape)
        [project] product = MatMul(flat, w)
        [scale] scaled = Mul(product, half)
        [squash] squashed = Tanh(scaled)
        [copy] same = Identity(squashed)
        [normalise] y = Softmax(same)
    }"""
    return parsed(text, w=W, shape=np.array([-1, 8]), half=np.array(0.5, np.float32))


def selection():
    """Most of its sizes are known only as it runs."""
    text = """g(float[n] x) => (float[1, k] y) {
        [gate] positive = Relu(x)
        [find] places = NonZero(positive)
        [cast] picked = Cast<to = 1>(places)
        [double] twice = Concat<axis = 1>(picked, picked)
        [root] y = Sqrt(twice)
    }"""
    return parsed(text)
