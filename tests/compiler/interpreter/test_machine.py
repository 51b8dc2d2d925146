import numpy as np
import pytest

from tensmith import ClosedError, InputError, live_resources
from tensmith.api.targets import resolve_target
from tensmith.backends import backend_for
from tensmith.base.dtypes import float32, int64
from tensmith.compiler.interpreter.machine import Interpreter
from tensmith.ir.expr.size import symbol
from tensmith.ir.graph.graph import trace
from tensmith.ir.graph.node import constant, origin, placeholder
from tensmith.ops.elementwise import add, sub
from tensmith.ops.indexing import gather
from tensmith.ops.products import matmul

WEIGHT = np.arange(12, dtype=np.float32).reshape(4, 3).T


@pytest.fixture
def interpreter():
    with Interpreter(backend_for(resolve_target("host"))) as opened:
        yield opened


def run(interpreter, graph, arrays):
    values = dict(interpreter.steps(graph, arrays))
    return [values[node] for node in graph.outputs.values()]


def layer(rows, offset):
    x = placeholder("x", float32, (symbol(rows), 3))
    y = add(matmul(x, constant(WEIGHT)), constant(offset, float32))
    return trace([x], {"y": y, "zero": sub(y, y)})


def test_kernels_are_shared_across_sizes_symbols_and_constants(interpreter):
    for name, rows, offset in (("n", 5, 1), ("n", 0, 1), ("m", 17, 2)):
        x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
        y, zero = run(interpreter, layer(name, offset), [x])
        np.testing.assert_array_equal(y, x @ WEIGHT + offset)
        assert not zero.any()
        assert len(interpreter.kernels) == 3


def test_failures_name_the_node(interpreter):
    x, at = placeholder("x", float32, (symbol("n"),)), placeholder("at", int64, ())
    with origin(["pick"]):
        graph = trace([x, at], {"y": gather(x, at, axis=0)})
    with pytest.raises(InputError, match="node 'pick': index 7 is out of range for an axis of size 2"):
        run(interpreter, graph, [np.ones(2, np.float32), np.array(7)])
    with pytest.raises(InputError, match=r"input 'x' has shape \(2, 2\)"):
        run(interpreter, graph, [np.ones((2, 2), np.float32), np.array(0)])


def test_closing_frees_the_code():
    before = live_resources()
    with Interpreter(backend_for(resolve_target("host"))) as interpreter:
        run(interpreter, layer("n", 1), [np.ones((1, 3), np.float32)])
    assert live_resources() == before
    with pytest.raises(ClosedError):
        run(interpreter, layer("n", 1), [np.ones((1, 3), np.float32)])
