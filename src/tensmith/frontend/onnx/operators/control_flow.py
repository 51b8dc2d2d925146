"""Branches and loops."""

from collections.abc import Mapping, Sequence
from functools import partial

from tensmith.base.dtypes import boolean, int64
from tensmith.frontend.onnx.call import Body, OnnxCall, axis_of
from tensmith.frontend.onnx.open_ranks import OpenRank, ranked
from tensmith.frontend.onnx.rank_guards import Predicate, rank_guards
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.values import (
    Form,
    Maybe,
    Value,
    as_form,
    contents,
    form_of,
    from_tensors,
    only_tensors,
    to_tensors,
)
from tensmith.ir.expr.size import Size, maximum
from tensmith.ir.graph.known import known_elements
from tensmith.ir.graph.node import Node, require
from tensmith.ops import flow
from tensmith.ops.blocks import Block, current_block, insist
from tensmith.ops.creation import scalar, settle
from tensmith.ops.elementwise import less, logical_and, logical_not
from tensmith.ops.movement import flip, moved, pad_axis, replaced, reshaped, row, same_shape, sliced

_RANKS = "whose rank depends on the run"


def _condition(value: Value) -> Node:
    (x,) = only_tensors([value], "conditions")
    require(x.dtype is boolean, f"a condition must be bool, but is {x}")
    return settle(reshaped(x, ()))


class _OpenRanksError(Exception):
    """The branches differ only in the ranks of lone elements. It holds the higher rank of each, by place."""


@converts("If", refuses="a result whose rank depends on data, unless it is one float that is only broadcast")
def if_(call: OnnxCall, condition: Node) -> Sequence[Value | OpenRank]:
    try:
        return _if(call, condition, {})
    except _OpenRanksError as error:
        (ranks,) = error.args
    refusal = (
        f"the rank of {call.result_name!r} depends on data, so it can only be broadcast against a tensor"
    )
    results = enumerate(_if(call, condition, ranks))
    return [OpenRank(x, refusal) if place in ranks and isinstance(x, Node) else x for place, x in results]


def _find_open_ranks(first: Sequence[Value], second: Sequence[Value]) -> None:
    pairs = {
        place: (a, b)
        for place, (a, b) in enumerate(zip(first, second))
        if isinstance(a, Node) and isinstance(b, Node) and a.rank != b.rank
    }
    if pairs and all(x.size == 1 and x.dtype.is_float for pair in pairs.values() for x in pair):
        raise _OpenRanksError({place: max(a.rank, b.rank) for place, (a, b) in pairs.items()})


def _if(call: OnnxCall, condition: Node, ranks: Mapping[int, int]) -> list[Value]:
    """The results at the places in `ranks` are lone elements, and are given those ranks."""
    condition, then, otherwise = _condition(condition), call["then_branch"], call["else_branch"]
    counts = {len(body.graph.output) for body in (then, otherwise)}
    require(counts == {len(call.outputs)}, f"each branch must give its {len(call.outputs)} outputs")
    if (truth := flow.truth_of(condition)) is not None:
        return list((then if truth else otherwise)())
    given: list[list[Value]] = []
    guards, known = rank_guards(), known_elements(condition)
    may_choose = known or guards.given is not None
    predicate = Predicate(known[0] if known else None, f"the condition that gives {call.result_name!r}")

    def attempt(body: Body) -> tuple[Block, list[Value]]:
        with Block().open() as block:
            values = enumerate(map(ranked, body()))
            return block, [_lone(x, ranks[place]) if place in ranks else x for place, x in values]

    def run(body: Body, truth: bool) -> list[Node]:
        # A branch's error is put off until it runs, so it must not come from a wrong guess at a rank.
        with guards.inside(predicate, truth):
            block, values = next(guards.solutions(partial(attempt, body)))
        current_block().adopt(block)
        given.append(values)
        if not may_choose:
            _find_open_ranks(given[0], values)
        return to_tensors(values)

    def choose(first: Sequence[Node], second: Sequence[Node]) -> bool:
        """Exporters branch where an axis is meant to be squeezed, so the lower rank is the likely one."""
        likely = sum(x.rank for x in first) <= sum(x.rank for x in second)
        truth = guards.decide(predicate, likely, f"the If's result {call.result_name!r}")
        if not known:
            flow.insist_on(condition if truth else logical_not(condition), guards.message(predicate, truth))
        return truth

    branches = partial(run, then, True), partial(run, otherwise, False)
    results = flow.branch(condition, *branches, choose if may_choose else None)
    return from_tensors([form_of(a) | form_of(b) for a, b in zip(given[0], given[-1])], results)


def _lone(value: Value, rank: int) -> Node:
    assert isinstance(value, Node)
    return reshaped(value, (1,) * rank)


class _WidenedError(Exception):
    """A step gave a sequence or an optional that the forms of the loop's state did not allow for."""


@converts("Loop", refuses=f"a carried value {_RANKS}")
def loop(
    call: OnnxCall, limit: Node | None = None, start: Node | None = None, *initial: Value
) -> list[Value]:
    """As in ONNX Runtime, the body's condition counts even if the loop is given none to start with."""
    body: Body = call["body"]
    require(len(body.graph.output) > len(initial), "its body must give a condition and each carried value")
    most = None if limit is None else settle(reshaped(limit, ()))
    first = scalar(1, boolean) if start is None else _condition(start)
    forms = list(map(form_of, initial))
    given: list[Form] = []  # by the last step that was imported
    always = False

    def proceeds(done: Size, state: Sequence[Node]) -> Node:
        return state[0] if most is None else logical_and(state[0], less(scalar(done, int64), most))

    def step(done: Size, state: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        nonlocal always
        leading = map(body.shaped, (0, 1), (scalar(done, int64), scalar(1, boolean)))
        verdict, *results = body(*leading, *from_tensors(forms, state[1:]))
        following = list(map(as_form, results, forms))
        given[:] = map(form_of, following)
        if (wider := [a | b for a, b in zip(forms, given)]) != forms:
            forms[:] = wider
            raise _WidenedError
        verdict = _condition(verdict)
        always = flow.truth_of(verdict) is True
        return [verdict, *to_tensors(following)], only_tensors(results[len(forms) :], "its scan outputs")

    while True:
        try:
            (_, *last), stacks = flow.loop(proceeds, step, [first, *to_tensors(map(as_form, initial, forms))])
            break
        except _WidenedError:
            continue
    if always and flow.truth_of(first) and most is not None and (count := known_elements(most)):
        stacks = [same_shape(stack, replaced(stack.shape, 0, maximum(count[0], 0))) for stack in stacks]
    return [*map(_as_given, from_tensors(forms, last), given), *stacks]


def _as_given(value: Value, form: Form) -> Value:
    """An optional that the body always fills leaves the loop as its contents."""
    return contents(value) if isinstance(value, Maybe) and not form.is_optional else value


@converts("Scan", refuses=f"a state {_RANKS}")
def scan(call: OnnxCall, *operands: Node) -> list[Node]:
    lengths, operands = (operands[0], operands[1:]) if call.version < 9 else (None, operands)
    count = call["num_scan_inputs"]
    require(0 < count <= len(operands), f"it cannot scan {count} of its {len(operands)} inputs")
    initial, scanned = operands[:-count], operands[-count:]
    if call.version < 9:
        return _scan_batch(call, lengths, initial, scanned)
    axes = _settings(call, "scan_input_axes", count)
    scanned = tuple(moved(x, axis_of(axis, x.rank), 0) for x, axis in zip(scanned, axes))
    last, stacks = _scan(call["body"], initial, scanned, _settings(call, "scan_input_directions", count))
    for stack, axis, backward in zip(
        stacks, *(_settings(call, f"scan_output_{name}", len(stacks)) for name in ("axes", "directions"))
    ):
        last.append(moved(flip(stack, [0] if backward else []), 0, axis_of(axis, stack.rank)))
    return last


def _settings(call: OnnxCall, name: str, count: int) -> tuple[int, ...]:
    values: tuple[int, ...] = call.get(name, (0,) * count)
    require(len(values) == count, f"it needs {count} {name}, but has {len(values)}")
    return values


def _scan(
    body: Body, initial: Sequence[Node], scanned: Sequence[Node], backward: Sequence[int]
) -> tuple[list[Node], list[Node]]:
    length = scanned[0].shape[0]
    scanned = [same_shape(x, replaced(x.shape, 0, length)) for x in scanned]

    def step(done: Size, state: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        rows = (row(x, length - 1 - done if back else done) for x, back in zip(scanned, backward))
        results = only_tensors(body(*state, *rows), "its body's outputs")
        return results[: len(state)], results[len(state) :]

    return flow.repeat(length, step, initial)


def _scan_batch(
    call: OnnxCall, lengths: Node | None, initial: Sequence[Node], scanned: Sequence[Node]
) -> list[Node]:
    """In opset 8 every operand starts with a batch axis, and each of its rows may have its own length."""
    batch, longest = scanned[0].shape[:2]
    backward = _settings(call, "directions", len(scanned))

    def step(done: Size, _: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        (length,) = (longest,) if lengths is None else call.sizes(row(lengths, done), "sequence_lens")
        insist(length, longest, "a sequence length is {}, but the inputs have {} steps", length, longest)
        rows = [sliced(row(x, done), 0, 0, length) for x in scanned]
        last, stacks = _scan(call["body"], [row(x, done) for x in initial], rows, backward)
        return [], [*last, *(pad_axis(x, scalar(0, x.dtype), 0, 0, longest - length) for x in stacks)]

    return flow.repeat(batch, step, [])[1]
