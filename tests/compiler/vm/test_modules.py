import numpy as np
import pytest

from tensmith.base.dtypes import boolean, float32, int64
from tensmith.base.errors import UnsupportedError
from tensmith.ir.graph import control as c
from tensmith.ir.graph.graph import trace
from tensmith.ir.graph.node import constant, placeholder
from tensmith.ir.graph.types import TensorType
from tensmith.ops.elementwise import add, tanh
from tensmith.ops.movement import transpose
from tensmith.ops.products import matmul
from tensmith.runtime.values import Closure
from tests.runtime.modules import INTEGER, VECTOR, M, N, branch, compiled, function, graph, repeat

TRUTH = TensorType(boolean, ())


def test_regions_and_functions_share_kernels_and_weights():
    table = np.random.default_rng(0).standard_normal((192, 192), np.float32) / 16
    weight = constant(table)

    def layer(x):
        return tanh(matmul(x, transpose(weight, order=(1, 0))))

    rows, others = TensorType(float32, (N, 192)), TensorType(float32, (M, 192))
    with compiled(
        once=function(layer, x=rows),
        twice=function(lambda p, x: branch(p, layer, lambda x: x, x=layer(x)), p=TRUTH, x=others),
    ) as program:
        x = table[:5]
        expected = np.tanh(np.tanh(x @ table.T) @ table.T)
        np.testing.assert_allclose(program.call(Closure("twice"), [True, x]), expected, atol=1e-5)
        assert program.manifest.sections["weights"][1] < 1.5 * table.nbytes
        assert len(program.manifest.objects) == 1 + 2 + 3  # the kernel, the VM and the pool


def test_regions_take_turns_in_one_arena():
    def layers(x):
        return matmul(matmul(x, x), x)

    square = TensorType(float32, (N, N))
    with compiled(cube=function(lambda k, x: repeat(k, layers, x, square), k=INTEGER, x=square)) as program:
        for n in (2, 70, 5):
            shift = np.roll(np.eye(n, dtype=np.float32), 1, 0)
            trace = program.trace_call(Closure("cube"), [2, shift])
            np.testing.assert_array_equal(trace.outputs, np.linalg.matrix_power(shift, 9))
            assert [(buffer.offset, buffer.shape) for buffer in trace.buffers] == [(0, (n, n))] * 2
            assert all(trace.calls[buffer.last_launch].name == "matmul" for buffer in trace.buffers)
        with pytest.raises(UnsupportedError, match="no function 'main'"):
            program.run({})


def test_a_main_with_control_flow_has_defaults_and_named_outputs():
    p, x = placeholder("p", boolean, (), np.array(True)), placeholder("x", float32, (N,))
    y = branch(p, lambda x: add(x, x), lambda x: constant([9], float32), x=x)
    with compiled(main=c.Function(trace([p, x], {"y": y, "x": x, "again": y}))) as program:
        assert [info.name for info in program.inputs] == ["x"]
        assert [part.tolist() for part in program.run({"x": [1, 2]})] == [[2, 4], [1, 2], [2, 4]]
        assert program.run({"x": [1, 2], "p": False}, ["again"])[0].tolist() == [9]


def test_branches_nest_deeper_than_pythons_stack():
    inner = graph(lambda p: constant(7, int64), p=TRUTH)
    otherwise = graph(lambda p: constant(0, int64), p=TRUTH)
    for _ in range(1500):
        inner = graph(lambda p, inner=inner: c.if_(p, inner, otherwise, [p]), p=TRUTH)
    with compiled(main=c.Function(inner), unused=function(lambda x: x, x=VECTOR)) as program:
        assert [program.run({"p": p})[0] for p in (True, False)] == [7, 0]
