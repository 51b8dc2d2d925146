import numpy as np
import pytest

import tensmith
from tests.small_models import parse


@pytest.fixture(scope="session")
def network():
    """Two products, each long enough to keep two threads busy."""
    graph = """g (float[n, 512] x) => (float[n, 512] y) {
        [first] h = MatMul(x, w)
        [activation] a = Relu(h)
        [second] y = MatMul(a, w)
    }"""
    return parse(graph, w=np.eye(512, dtype=np.float32))


@pytest.fixture
def model(network):
    with tensmith.compile(network, threads=2) as model:
        yield model


@pytest.fixture
def feeds():
    return {"x": np.ones((64, 512), np.float32)}
