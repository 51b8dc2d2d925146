"""Modules written directly in the graph IR, which test the VM without the language."""

import io
from functools import cache

from tensmith.backends import backend_for
from tensmith.base.dtypes import float32, int64
from tensmith.base.host import host_target
from tensmith.compiler.pipeline import compile_module
from tensmith.ir.expr.size import atom_of, symbol
from tensmith.ir.graph import control as c
from tensmith.ir.graph.node import constant
from tensmith.ir.graph.types import FunctionType, TensorType, TupleType
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import add, equal, less, mul, sub
from tensmith.ops.indexing import gather
from tensmith.ops.movement import concat
from tensmith.runtime.executable import Executable

N, M = symbol("n"), symbol("m")
INTEGER, VECTOR = TensorType(int64, ()), TensorType(float32, (N,))
COUNTING = FunctionType((INTEGER,), INTEGER)
ZERO, ONE = constant(0, int64), constant(1, int64)


def graph(build, **types):
    inputs = [c.parameter(name, type_) for name, type_ in types.items()]
    with c.recording() as kept:
        return c.body(inputs, build(*inputs), kept)


def function(build, captures=0, sizes=(), **types):
    return c.Function(graph(build, **types), captures, tuple(map(atom_of, sizes)))


def branch(condition, then, otherwise, **operands):
    types = {name: node.type for name, node in operands.items()}
    return c.if_(condition, graph(then, **types), graph(otherwise, **types), list(operands.values()))


def loop(condition, step, state, type_, carried=(), **operands):
    types = {"state": type_} | {name: node.type for name, node in operands.items()}
    bodies = graph(condition, **types), graph(step, **types)
    return c.while_(*bodies, state, list(operands.values()), tuple(map(atom_of, carried)))


def repeat(count, step, first, type_, carried=(), **operands):
    """`step` applied `count` times."""
    final = loop(
        lambda state, *_: less(ZERO, c.field(state, 0)),
        lambda state, *rest: c.make_tuple(sub(c.field(state, 0), ONE), step(c.field(state, 1), *rest)),
        c.make_tuple(count, first),
        TupleType((INTEGER, type_)),
        carried,
        **operands,
    )
    return c.field(final, 1)


def compiled(**functions):
    file = io.BytesIO()
    host_functions = compile_module(c.Module(functions), backend_for(host_target()), file)
    return Executable(file, 2, host_functions)


def _triangle(k):
    return branch(
        equal(k, ZERO), lambda k: ZERO, lambda k: add(k, c.call("triangle", COUNTING, [sub(k, ONE)])), k=k
    )


def _double_down(k, x):
    type_ = FunctionType((INTEGER, VECTOR), VECTOR, frozenset([atom_of(N)]))
    again = lambda k, x: c.call("double_down", type_, [sub(k, ONE), add(x, x)])  # noqa: E731
    return branch(equal(k, ZERO), lambda k, x: x, again, k=k, x=x)


def _chain(k, first):
    return repeat(k, lambda inner: c.closure("link", COUNTING, [inner]), first, COUNTING)


@cache
def library_artifact(target=None):
    scale_type = FunctionType((VECTOR,), VECTOR)
    functions = {
        "square": function(lambda x: mul(x, x), x=VECTOR),
        "successor": function(lambda k: add(k, ONE), k=INTEGER),
        "triangle": function(_triangle, k=INTEGER),
        "double_down": function(_double_down, k=INTEGER, x=VECTOR),
        "runaway": function(lambda k: c.call("runaway", COUNTING, [k]), k=INTEGER),
        "scale": function(mul, 1, [N], y=VECTOR, x=VECTOR),
        "scaler": function(lambda x: c.closure("scale", scale_type, [x], [atom_of(N)]), x=VECTOR),
        "twice": function(lambda f, k: c.apply(f, [c.apply(f, [k])]), f=COUNTING, k=INTEGER),
        "link": function(lambda k, inner: c.apply(inner, [add(k, ONE)]), 1, k=INTEGER, inner=COUNTING),
        "chain": function(_chain, k=INTEGER, first=COUNTING),
        "drop_chain": function(lambda k: (_chain(k, c.closure("successor", COUNTING)), k)[1], k=INTEGER),
        "swap": function(
            lambda pair: c.make_tuple(c.field(pair, 1), c.field(pair, 0), c.field(pair, 0), ONE),
            pair=TupleType((VECTOR, TupleType((VECTOR, INTEGER)))),
        ),
        "count_up": function(lambda k: iota(count=c.size_from(k), dtype=int64), k=INTEGER),
        "look_up": function(
            lambda x, k: gather(x, c.call("successor", COUNTING, [k]), axis=0), x=VECTOR, k=INTEGER
        ),
        "spin": function(lambda k: loop(lambda _: constant(True), lambda k: k, k, INTEGER), k=INTEGER),
        "main": function(
            lambda k, x: repeat(
                k,
                lambda seen, x: concat(seen, add(x, scalar(M, float32)), axis=0),
                x,
                TensorType(float32, (M,)),
                [M],
                x=x,
            ),
            k=INTEGER,
            x=VECTOR,
        ),
    }
    file = io.BytesIO()
    compile_module(c.Module(functions), backend_for(target or host_target()), file)
    return file.getvalue()


def load_library(threads=2):
    return Executable(io.BytesIO(library_artifact()), threads)
