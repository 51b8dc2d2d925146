"""Rewrites each masked load as a test and a load for each lane.

A GPU has no such instruction, and LLVM does much the same. But where it has found the mask to be constant and
the address aligned, it keeps the load whole, and then aborts because the other lanes must read as zero.
"""

from collections.abc import Iterator
from dataclasses import replace

from tensmith.ir.expr.scalar import Const, Expr, shuffle, splat, vector
from tensmith.ir.loop import nodes
from tensmith.ir.loop.builder import Array, Builder


def without_masked_loads(block: nodes.Block) -> nodes.Block:
    return tuple(new for statement in block for new in _rewritten(statement))


def _rewritten(statement: nodes.Statement) -> Iterator[nodes.Statement]:
    match statement:
        case nodes.Load(result, address, Expr() as mask) if address.lanes == 1:
            b, lanes = Builder("lanes"), []
            source = Array(b, b.let(address), result.dtype, statement.invariant)
            active = b.let(splat(mask, result.lanes))
            for lane in range(result.lanes):
                value = b.cell(Const(0, result.dtype))
                with b.if_(active if result.lanes == 1 else shuffle([lane], active)):
                    value.value = source[lane]
                lanes.append(value.value)
            yield from (*b.finish().body, nodes.Let(result, vector(lanes) if lanes[1:] else lanes[0]))
        case nodes.For() | nodes.While():
            yield replace(statement, body=without_masked_loads(statement.body))
        case nodes.If(condition, then, otherwise):
            yield nodes.If(condition, without_masked_loads(then), without_masked_loads(otherwise))
        case _:
            yield statement
