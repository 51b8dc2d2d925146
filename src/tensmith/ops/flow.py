"""Branches and loops over lists of tensors. Their bodies are functions that may use any value in scope."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tensmith.base.dtypes import boolean, int64
from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Atom, Size, Symbol, leaves, maximum, minimum
from tensmith.ir.graph import control
from tensmith.ir.graph.graph import Graph
from tensmith.ir.graph.known import known_elements
from tensmith.ir.graph.node import Node, escape, placeholder, require
from tensmith.ir.graph.types import TupleType, fresh_size, lone_symbol
from tensmith.ops.blocks import Block, current_block, insist
from tensmith.ops.creation import scalar, settle
from tensmith.ops.data_sizes import as_size
from tensmith.ops.elementwise import less, logical_not
from tensmith.ops.movement import expand, reshaped, same_shape
from tensmith.ops.precision import convert

Branch: TypeAlias = Callable[[], Sequence[Node]]
Choose: TypeAlias = Callable[[Sequence[Node], Sequence[Node]], bool]
# Each is given the number of steps so far, and the state.
Proceeds: TypeAlias = Callable[[Size, Sequence[Node]], Node]
Step: TypeAlias = Callable[[Size, Sequence[Node]], tuple[Sequence[Node], Sequence[Node]]]


def truth_of(condition: Node) -> bool | None:
    """The value of a bool scalar, if it is known at compile time."""
    known = known_elements(condition)
    return bool(known[0]) if known and isinstance(known[0], int) else None


def insist_on(condition: Node, message: str) -> None:
    """Make it an error for a bool scalar to be false."""
    insist(1, as_size(settle(convert(condition, int64))), escape(message))


def branch(condition: Node, then: Branch, otherwise: Branch, choose: Choose | None = None) -> Sequence[Node]:
    """The results of one of two bodies, which may differ in their sizes.

    A body that cannot work on operands of these shapes is an error only when it is chosen. If their
    results differ in rank, `choose` says whether to keep the first alone, and must guard that.
    """
    if (truth := truth_of(condition)) is not None:
        return (then if truth else otherwise)()
    drafts: list[tuple[Block, Node]] = []
    faults: list[tuple[Node, str]] = []
    for build, avoided in ((then, logical_not(condition)), (otherwise, condition)):
        try:
            with Block().open() as block:
                drafts.append((block, control.make_tuple(*build())))
        except ModelError as error:
            faults.append((avoided, str(error)))
    if not drafts:
        raise ModelError(faults[0][1])
    if faults:
        insist_on(*faults[0])
        current_block().adopt(drafts[0][0])
        return drafts[0][1].inputs
    results = drafts[0][1].inputs, drafts[1][1].inputs
    if choose and any(a.rank != b.rank for a, b in zip(*results)):
        _require_same_types(*results, "the branches")
        block, result = drafts[0 if choose(*results) else 1]
        current_block().adopt(block)
        return result.inputs
    _require_alike(*results, "the branches")
    operands = _captures(drafts)
    first, second = (_body(block, result, operands) for block, result in drafts)
    return _fields(control.if_(condition, first, second, operands))


def switch(key: Node, cases: Sequence[tuple[int, Branch]]) -> Sequence[Node]:
    """The results of the case for `key`, an int64 scalar that must be one of theirs. They are in order."""
    if len(cases) == 1:
        return cases[0][1]()
    low, high = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    return branch(less(key, scalar(high[0][0], int64)), lambda: switch(key, low), lambda: switch(key, high))


def repeat(count: Size, step: Step, initial: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Like `loop`, for a number of steps that is known before it starts."""
    final, stacks = loop(lambda done, _: less(scalar(done, int64), scalar(count, int64)), step, initial)
    return final, [same_shape(stack, (count, *stack.shape[1:])) for stack in stacks]


def loop(proceeds: Proceeds, step: Step, initial: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Gives the last state and the stacks. `step` gives the next state, and a tensor to add to each stack.

    The state's sizes may change from step to step.
    """
    done = fresh_size()
    block, state, following, items = _draft_step(step, done, initial)
    changing = {
        size for x, first in zip(state, initial) for size, n in zip(x.shape, first.shape) if size != n
    }
    local: set[Atom] = {*_symbols([done, *changing]), *(atom for node in block.kept for atom in node.binds)}
    # The sizes of stacked tensors that only the loop knows. They leave it as those of an empty tensor.
    found = {size: fresh_size() for x in items for size in x.shape if not leaves(size).isdisjoint(local)}
    with block.open():
        for size, before in found.items():
            message = "what it stacks must keep its shape, but a size went from {} to {}"
            insist(minimum(done, 1) * maximum(size - before, before - size), 0, message, before, size)
        clock = placeholder("clock", boolean, (0, done, *found.values()))
        buffers = [placeholder("stack", x.dtype, (fresh_size(),)) for x in items]
        ticked = _empty((done + 1, *found))
        result = control.make_tuple(ticked, *following, *map(control.append, buffers, items))
    with Block().open() as test:
        verdict = proceeds(done, state)

    parts = [clock, *state, *buffers]
    operands = [x for x in _captures([(block, result), (test, verdict)]) if x not in parts]
    first = control.make_tuple(
        _empty((0,) * (1 + len(found))), *initial, *(expand(scalar(0, x.dtype), shape=(0,)) for x in items)
    )
    carried = _symbols([*clock.shape, *changing, *(buffer.size for buffer in buffers)])
    bodies = _body(test, verdict, operands, parts), _body(block, result, operands, parts)
    _, *last = _fields(control.while_(*bodies, first, operands, carried))
    shapes = ((done, *(found.get(size, size) for size in x.shape)) for x in items)
    return last[: len(state)], list(map(reshaped, last[len(state) :], shapes))


def _draft_step(
    step: Step, done: Size, initial: Sequence[Node]
) -> tuple[Block, list[Node], Sequence[Node], Sequence[Node]]:
    """Assume that no size changes, and try again with a symbol for each one that does."""
    shapes = [x.shape for x in initial]
    while True:
        with Block().open() as block:
            state = [placeholder("state", x.dtype, shape) for x, shape in zip(initial, shapes)]
            following, items = step(done, state)
        _require_alike(initial, following, "the first step and the next")
        widened = [
            tuple(
                fresh_size() if size == first != after else size
                for size, first, after in zip(shape, x.shape, y.shape)
            )
            for shape, x, y in zip(shapes, initial, following)
        ]
        if widened == shapes:
            return block, state, following, items
        shapes = widened


def _require_same_types(first: Sequence[Node], second: Sequence[Node], what: str) -> None:
    require(len(first) == len(second), f"{what} differ in their number of values")
    for a, b in zip(first, second):
        require(a.dtype is b.dtype, f"{what} differ in a value's type: {a} and {b}")


def _require_alike(first: Sequence[Node], second: Sequence[Node], what: str) -> None:
    _require_same_types(first, second, what)
    for a, b in zip(first, second):
        if a.rank != b.rank:
            raise UnsupportedError(
                f"{what} differ in a value's rank, which must be known at compile time: {a} and {b}"
            )


def _empty(sizes: Shape) -> Node:
    return expand(scalar(0, boolean), shape=(0, *sizes))


def _symbols(sizes: Sequence[Size]) -> list[Symbol]:
    return sorted(filter(None, map(lone_symbol, sizes)))


def _fields(value: Node) -> list[Node]:
    assert isinstance(value.type, TupleType)
    return [control.field(value, index) for index in range(len(value.type.fields))]


def _captures(drafts: Sequence[tuple[Block, Node]]) -> list[Node]:
    return list(dict.fromkeys(node for block, result in drafts for node in block.captures(result)))


def _body(block: Block, result: Node, operands: Sequence[Node], state: Sequence[Node] = ()) -> Graph:
    inputs = [control.parameter(f"%{place}", node.type) for place, node in enumerate(operands)]
    given: Mapping[Node, Node] = dict(zip(operands, inputs))
    if state:
        inputs.insert(0, control.parameter("state", TupleType(tuple(node.type for node in state))))
        given = {**given, **dict(zip(state, _fields(inputs[0])))}
    return block.close(result, inputs, given)
