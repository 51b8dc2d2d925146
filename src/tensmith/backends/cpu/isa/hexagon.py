"""Rewrites as scalars the vectors that HVX cannot hold.

LLVM would do this too, but for Hexagon it aborts on many vectors of booleans, floats and 64-bit integers, and
it widens a short or masked load into one that reads past the buffer. So it is shown only integer arithmetic,
and loads and stores of whole registers.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

from tensmith.base.dtypes import boolean, int64, pointer
from tensmith.base.target import Target
from tensmith.ir.expr.dots import DOTS
from tensmith.ir.expr.scalar import (
    COMPARISONS,
    Const,
    Expr,
    Primitive,
    Temp,
    advance,
    cast,
    operands_first,
    select,
    shuffle,
    smaller,
    splat,
    vector,
)
from tensmith.ir.loop import nodes
from tensmith.ir.loop.builder import Array, Builder

_VECTOR_OPERATIONS = {
    *("add", "sub", "mul", "fma", "neg", "abs", "min", "max", "and", "or", "xor", "shl", "shr"),
    *("cast", "bitcast", *DOTS),
}
_NARROWEST_LANE = 4  # bytes; LLVM pads a vector of narrower integers to fill a register


def split_vectors(function: nodes.Function, target: Target) -> nodes.Function:
    splitter = _Splitter(target)
    return replace(function, body=(nodes.Allocate(splitter.spare, int64, 1), *splitter.block(function.body)))


def _copy(source: Array, destination: Array, count: Expr) -> None:
    b = source.builder
    with b.loop(b.index(count, low=None)) as lane:
        destination[lane] = source[lane]


class _Splitter:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.spare = Temp("spare", pointer)  # where inactive lanes load and store
        # Each expression's replacement: one expression, or a scalar for each lane.
        self._forms: dict[Expr, Expr | list[Expr]] = {}
        self._sources: dict[Expr, Expr] = {}  # what each split temporary names

    def block(self, block: nodes.Block) -> nodes.Block:
        return tuple(new for statement in block for new in self._statement(statement))

    def _statement(self, statement: nodes.Statement) -> Iterator[nodes.Statement]:
        match statement:
            case nodes.Let(Temp() as result, value) if result.lanes > 1 and not self._fits(result):
                self._forms[result], self._sources[result] = self._form(value), value
            case nodes.Load(result, address, mask) if (
                count := self._part(result, address, mask)
            ) is not None:
                b = Builder("part")
                staged = b.allocate(result.dtype, result.lanes)
                staged.store(0, Const(0, result.dtype, result.lanes))
                _copy(b.array(self._whole(address), result.dtype), staged, count)
                yield from (*b.finish().body, nodes.Load(result, staged.base))
            case nodes.Store(address, value, mask) if (count := self._part(value, address, mask)) is not None:
                b = Builder("part")
                staged = b.allocate(value.dtype, value.lanes)
                staged.store(0, self._whole(value))
                _copy(staged, b.array(self._whole(address), value.dtype), count)
                yield from b.finish().body
            case nodes.Load(result, address, mask) if not self._is_plain(result, address, mask):
                yield from self._load(statement)
            case nodes.Store(address, value, mask) if not self._is_plain(value, address, mask):
                for (place, active), lane in zip(self._places(value, address, mask), self._lanes(value)):
                    if not isinstance(active, Const) or active.value:
                        yield nodes.Store(select(active, place, self.spare), lane)
            case nodes.For() | nodes.While():
                yield replace(statement, body=self.block(statement.body))
            case nodes.If(condition, then, otherwise):
                yield nodes.If(self._whole(condition), self.block(then), self.block(otherwise))
            case nodes.Call():
                arguments = tuple(map(self._whole, statement.arguments))
                yield replace(statement, address=self._whole(statement.address), arguments=arguments)
            case _:
                fields: dict[str, Any] = {
                    name: self._whole(value)
                    for name, value in vars(statement).items()
                    if name != "result" and isinstance(value, Expr)
                }
                yield replace(statement, **fields)

    def _load(self, load: nodes.Load) -> Iterator[nodes.Load]:
        dtype, parts = load.result.dtype, list[Expr]()
        for place, active in self._places(load.result, load.address, load.mask):
            part, is_known = Temp(load.result.name, dtype), isinstance(active, Const)
            parts.append(select(active, part, Const(0, dtype)))
            if parts[-1] is part or not is_known:
                yield nodes.Load(
                    part, select(active, place, self.spare), invariant=load.invariant and is_known
                )
        self._forms[load.result] = parts if load.result.lanes > 1 else parts[0]

    def _part(self, value: Expr, address: Expr, mask: Expr | int | None) -> Expr | None:
        """How many leading lanes of a register an access covers, if it is of that kind.

        A loop takes them through the stack, which is far less code than an access for each lane.
        """
        if address.lanes > 1 or not self._fits(value) or self._is_plain(value, address, mask):
            return None
        if not isinstance(mask, Expr):
            return Const(value.lanes if mask is None else mask, int64)
        match self._sources.get(mask, mask):
            case Primitive(name="lt", arguments=(Primitive(name="iota"), Primitive(name="splat") as limit)):
                return smaller(cast(self._whole(limit.arguments[0]), int64), value.lanes)
        return None

    def _places(self, value: Expr, address: Expr, mask: Expr | int | None) -> Iterator[tuple[Expr, Expr]]:
        """Each lane's address, and whether it is active."""
        places, count = self._lanes(address), value.lanes
        if len(places) == 1:
            places = [advance(places[0], lane, value.dtype.itemsize) for lane in range(count)]
        if isinstance(mask, Expr):
            return zip(places, self._lanes(splat(mask, count)))
        return zip(places, (Const(mask is None or lane < mask, boolean) for lane in range(count)))

    def _fits(self, value: Expr) -> bool:
        lanes, dtype = value.lanes, value.dtype
        is_long = lanes * max(dtype.itemsize, _NARROWEST_LANE) >= self._target.vector_bytes
        return dtype.is_integer and self._target.has_vectors_of(dtype) and is_long and lanes.bit_count() == 1

    def _is_plain(self, value: Expr, address: Expr, mask: Expr | int | None) -> bool:
        fills = self._fits(value) and value.lanes * value.dtype.itemsize >= self._target.vector_bytes
        return mask is None and address.lanes == 1 and (value.lanes == 1 or fills)

    def _whole(self, value: Expr) -> Expr:
        form = self._form(value)
        if isinstance(form, Expr):
            return form
        return splat(form[0], len(form)) if len(set(form)) == 1 else vector(form)

    def _lanes(self, value: Expr) -> list[Expr]:
        form = self._form(value)
        if not isinstance(form, Expr):
            return form
        if form.lanes == 1 or isinstance(form, Const):
            return [Const(form.value, form.dtype) if isinstance(form, Const) else form] * form.lanes
        return [shuffle([lane], form) for lane in range(form.lanes)]

    def _form(self, value: Expr) -> Expr | list[Expr]:
        for part in operands_first([value], self._forms):
            form = self._primitive(part) if isinstance(part, Primitive) else part
            self._forms[part] = form[0] if isinstance(form, list) and len(form) == 1 else form
        return self._forms[value]

    def _primitive(self, node: Primitive) -> Expr | list[Expr]:
        name, arguments = node.name, node.arguments
        if name in _VECTOR_OPERATIONS and all(map(self._fits, (node, *arguments))):
            return self._on_whole_vectors(node)
        if name == "select" and self._fits(node) and (condition := self._condition(node)) is not None:
            return select(condition, *map(self._whole, arguments[1:]))
        if name == "iota":
            return [Const(lane, node.dtype) for lane in range(node.lanes)]
        columns = [*map(self._lanes, arguments)]
        joined = [lane for column in columns for lane in column]
        match name:
            case "vector" | "splat":
                return joined * (node.lanes // len(joined))
            case "shuffle":
                return [joined[position] for position in node.positions]
            case "any":
                return reduce(or_, joined)
        rows = zip(*(column * (node.lanes // len(column)) for column in columns))
        return [Primitive(name, row, node.dtype, 1) for row in rows]

    def _condition(self, choice: Primitive) -> Expr | None:
        """A choice's condition, if it is one scalar, or compares vectors like those chosen between."""
        condition = choice.arguments[0]
        if condition.lanes == 1:
            return self._whole(condition)
        if isinstance(condition, Primitive) and condition.name in COMPARISONS:
            compared = condition.arguments[0]
            if self._fits(compared) and compared.dtype.bits == choice.dtype.bits:
                return self._on_whole_vectors(condition)
        return None

    def _on_whole_vectors(self, node: Primitive) -> Expr:
        return Primitive(node.name, [*map(self._whole, node.arguments)], node.dtype, node.lanes)
