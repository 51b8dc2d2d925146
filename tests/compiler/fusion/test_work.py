"""Fusion may repeat a little arithmetic, but never raises the order of the work."""

import random

import pytest

from tensmith.backends import backend_for
from tensmith.compiler.fusion.fuse import fuse
from tensmith.compiler.fusion.group import read_index
from tensmith.ir.expr.formula import index_variables, walk
from tensmith.ir.expr.size import atom_of, product, substitute, symbol
from tensmith.ir.graph.graph import trace
from tensmith.ops.elementwise import add, sub, tanh
from tensmith.ops.indexing import gather
from tensmith.ops.movement import concat, expand, pad_axis, repeat, reshaped, slice_, tile, transpose
from tensmith.ops.reduction import reduce
from tensmith.ops.windows import Window, pool
from tests.compiler.harness import HOST_TARGETS, call_names, tensor

N = symbol("n")


def at(size, n):
    return substitute(size, {atom_of(N): n})


def terms(node, n, read=None):
    """For each of its elements; or how many times each reaches `read`."""
    around = (r for r in node.definition.reductions if read is None or read in walk(r.body))
    return at(product(extent for r in around for extent in r.extents), n)


def fused_work(group, n):
    """Terms that a kernel computes. It keeps a value only for another read at the same index."""
    if group.stages:
        return sum(at(node.size, n) * terms(node, n) for node in group.members)
    visits = {(group.root, index_variables(group.root.shape)): at(group.root.size, n)}
    for node in reversed(group.nodes):
        for index, count in [(index, count) for (own, index), count in visits.items() if own is node]:
            for read in node.definition.reads:
                if (operand := node.inputs[read.slot]) in group.members:
                    share = at(operand.size, n) / at(node.size, n) if node.op is concat else 1
                    visits[operand, read_index(node, read, index)] = count * share * terms(node, n, read)
    return sum(count * terms(node, n) for (node, _), count in visits.items())


def random_graph(seed):
    """Of matrices. A wide window or a long stride makes most of them empty while `n` is small."""
    rng, x = random.Random(seed), tensor("x", "n", 8)
    indices = tensor("indices", "n", dtype="int64")

    def strided(y):
        stride = rng.choice([2, 64, 160])
        return slice_(y, axis=0, start=0, count=y.shape[0] // stride, step=stride)

    def pooled(y):
        size, stride = rng.choice([(3, 1), (400, 160)])
        window = Window(size, (y.shape[0] - size) // stride + 1, stride)
        image = pool(reshaped(y, (1, *y.shape)), combiner="max", windows=(window,))
        return reshaped(image, image.shape[1:])

    def reduced(y):
        return tanh(reduce(y, combiner=rng.choice(["sum", "max"]), axes=rng.choice([(0,), (0, 1), (1,)])))

    def padded(y):
        return pad_axis(y, reshaped(reduce(y, combiner="min", axes=(0, 1)), ()), 0, 0, y.shape[0])

    steps = [
        tanh,
        padded,
        lambda y: rng.choice([add, sub])(y, reduced(y)),
        lambda y: expand(reduced(y), shape=y.shape),
        lambda y: gather(expand(reduced(y), shape=y.shape), indices, axis=0),
        lambda y: gather(reduce(y, combiner="sum", axes=(0,)), indices, axis=0),
        lambda y: concat(y, reduce(y, combiner="sum", axes=(0,)), axis=0),
        lambda y: tile(reduce(y, combiner="sum", axes=(0,)), (y.shape[0], 1)),
        lambda y: transpose(repeat(transpose(y, order=(1, 0)), axis=1, times=2), order=(1, 0)),
    ]
    y = rng.choice([tanh, strided, pooled])(x)
    for _ in range(4):
        y = rng.choice(steps)(y)
    return trace([x, indices], {"y": y})


@pytest.mark.parametrize("seed", range(60))
def test_fused_work_grows_no_faster_than_unfused_work(seed):
    graph = random_graph(seed)
    constants = {node for node in graph.nodes if node.is_constant}
    groups = fuse(graph, constants, backend_for(HOST_TARGETS[-1]).patterns())

    def share(n):
        unfused = sum(at(node.size, n) * terms(node, n) for node in graph.nodes if node not in constants)
        return sum(fused_work(group, n) for group in groups) / unfused

    assert share(1 << 24) < 1.1 * share(1 << 16) < 4


def test_a_maximum_after_a_long_stride_is_computed_once():
    x = tensor("x", "b", "n")
    frames = slice_(x, axis=1, start=0, count=(x.shape[1] - 512) // 160 + 1, step=160)
    assert call_names([x], sub(frames, reduce(frames, combiner="max", axes=(0, 1))))[-1] == "sub"
