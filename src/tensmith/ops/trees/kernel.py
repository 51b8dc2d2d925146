"""Evaluates a forest, a block of rows at a time, in one of two ways. Neither branches on a test's outcome.

A *sweep* (QuickScorer) has a row in each lane, and makes every test of a tree, so that it loads whole vectors
and never gathers a node. A row that would go right rules out the leaves on that node's left, and the first
leaf that remains is the row's own:

        a            a goes left,  and rules out nothing
       / \\           b goes right, and rules out 0
      b   c          c goes right, and rules out 2
     0 1 2 3         which leaves 1 and 3, so the row ends at 1

A *walk* follows one row down several trees at once. It costs a tree's depth and not its size, so it
takes large trees, and blocks with few rows. Both add the trees up in order, and so give the same bits.
"""

import math
from dataclasses import dataclass

import numpy as np

from tensmith.base.dtypes import TENSOR_DTYPES, DType, float32, int32, int64
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.scalar import (
    Const,
    Expr,
    bitcast,
    cast,
    equal,
    expr,
    iota,
    larger,
    less,
    not_equal,
    select,
    smaller,
)
from tensmith.ir.expr.size import Size, at_most, minimum
from tensmith.ir.graph.node import Node, constant, require_at_most
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Array
from tensmith.ops.precision import convert
from tensmith.ops.routine import Loops, routine
from tensmith.ops.trees.forest import Forest
from tensmith.ops.trees.tables import IDENTITIES, Aggregate, Plan, Tables, pack

_VECTORS = 4  # of rows in a sweep, which share the loads of each test
_WALKED_ROWS = 128  # go down a group of trees while it is in cache
_SHALLOW = 8  # steps; in deeper trees it pays to ask whether every walk has ended
_STEP_CYCLES, _WORD_CYCLES = 2.5, 30


def forest_scores(x: Node, forest: Forest, aggregate: Aggregate) -> Node:
    """`[rows, targets]`, in the weights' type. A target with no vote gets the aggregate's identity."""
    plan, tables = pack(forest, aggregate)
    # A constant of one element would have no address.
    operands = (constant(np.append(table, np.zeros(2, table.dtype))) for table in tables)
    return tree_ensemble(convert(x, TENSOR_DTYPES[forest.thresholds.dtype.name]), *operands, plan=plan)


def _scores_type(x: Tensor, *tables: Tensor, plan: Plan) -> TensorType:
    message = "feature {} is out of range for an input with {} features"
    require_at_most(plan.features, x.shape[1], message, plan.features - 1, x.shape[1])
    return TensorType(tables[-1].dtype, (x.shape[0], plan.targets))


def _operations(x: Tensor, *tables: Tensor, plan: Plan) -> Size:
    """A step takes a load of the node, one of the feature, a comparison and a choice."""
    return x.shape[0] * (4 * plan.steps + plan.trees * plan.width)


@routine(_scores_type, _operations)
def tree_ensemble(kernel: Loops, node: Node) -> None:
    b, plan, (rows, features) = kernel.b, node.attributes["plan"], node.inputs[0].shape
    lanes = max(kernel.target.vector_bytes // 4, 1)
    fewest = _fewest_swept_rows(plan, lanes, node.inputs[0].dtype)
    sweeps = fewest <= _VECTORS * lanes and not at_most(rows, fewest - 1)
    size = _VECTORS * lanes if sweeps else _WALKED_ROWS
    keys = kernel.scratch(node.inputs[2].dtype, max(plan.columns, 1) * size)
    totals = kernel.scratch(node.dtype, plan.targets * size * sweeps)
    with kernel.task_loop((rows + size - 1) // size) as task:
        x = kernel.array(node.inputs[0]).shifted(task * size * features)
        scores = kernel.output.shifted(task * size * plan.targets)
        block = _Block(kernel, node, plan, x, minimum(rows - task * size, size), keys, scores)
        if not sweeps:
            _walk(block)
            return
        with b.if_(less(block.rows, fewest)):
            _walk(block)
        with b.else_():
            _sweep(block, lanes, totals)


def _fewest_swept_rows(plan: Plan, lanes: int, dtype: DType) -> int:
    """A sweep costs the same however few of its lanes hold rows."""
    size = _VECTORS * lanes
    if not plan.words:
        return size + 1
    lookups = plan.trees * plan.width + plan.columns
    sweep = plan.tests * _VECTORS * dtype.itemsize / 4 + plan.words * _WORD_CYCLES + lookups * size
    return max(math.ceil(sweep / (_STEP_CYCLES * (plan.steps + lookups))), 2)


@dataclass(frozen=True)
class _Block:
    kernel: Loops
    node: Node
    plan: Plan
    x: Array
    rows: Size
    keys: Array
    scores: Array

    def table(self, name: str) -> Array:
        return self.kernel.array(self.node.inputs[1 + Tables._fields.index(name)])

    def combine(self, total: Expr, value: Expr) -> Expr:
        if self.plan.aggregate == "sum":
            return total + value
        return (smaller if self.plan.aggregate == "min" else larger)(total, value)

    def first_target(self, table: Array, place: Size) -> Size:
        return 0 if self.plan.width == self.plan.targets else self.kernel.b.index(cast(table[place], int64))

    def store_keys(self, rows: Expr, column: Size, place: Size) -> None:
        b, key, about = self.kernel.b, self.keys.dtype, self.table("columns").shifted(4 * column)
        lowest, highest = key.limits
        value = self.x.shifted(about[0]).load(rows * self.node.inputs[0].shape[1], rows.lanes)
        bits, sign = bitcast(value, key), cast(about[1], key)
        own = b.let(select(not_equal(value, value), lowest, select(bits < 0, -(bits & highest), bits)))
        self.keys[place] = own * sign
        if self.plan.has_sets:
            with b.loop(b.index(about[3]), begin=b.index(about[2])) as member:
                found = equal(own, self.table("members")[member])
                self.keys[place] = self.keys.load(place, rows.lanes) | cast(found, key)


def _walk(block: _Block) -> None:
    b, plan, nodes = block.kernel.b, block.plan, block.table("nodes")
    with b.loop(block.rows, "row") as row:
        with b.loop(plan.columns, "column") as column:
            block.store_keys(expr(row), column, row * plan.columns + column)
        with b.loop(plan.targets, "target") as target:
            block.scores[row * plan.targets + target] = IDENTITIES[plan.aggregate]

    with b.loop(-(-plan.trees // plan.in_flight), "group") as group, b.loop(block.rows, "row") as row:
        starts = block.table("starts").shifted(3 * plan.in_flight * group)
        keys, scores = block.keys.shifted(row * plan.columns), block.scores.shifted(row * plan.targets)
        places = [b.cell(cast(starts[3 * tree], int64)) for tree in range(plan.in_flight)]
        with b.loop(b.index(cast(starts[1], int64)), "step", hot=True):
            moved = expr(0)
            for place in places:
                here = place.value
                record = nodes.shifted(here)
                goes_right = keys[record[0]] > record[1]
                place.value = child = cast(record[cast(goes_right, int64) + 2], int64)
                moved = b.let(moved | (here ^ child))
            if plan.depth > _SHALLOW:
                with b.if_(equal(moved, 0)):
                    b.break_()
        leaves = [block.table("values").shifted(nodes[place.value + 3]) for place in places]
        firsts = [block.first_target(starts, 3 * tree + 2) for tree in range(plan.in_flight)]
        with b.loop(plan.width, "target") as target:
            for first, value in zip(firsts, [leaf[target] for leaf in leaves]):
                scores[first + target] = block.combine(scores[first + target], value)


def _sweep(block: _Block, lanes: int, totals: Array) -> None:
    b, plan, size = block.kernel.b, block.plan, _VECTORS * lanes
    trees, words, tests = map(block.table, ("trees", "words", "tests"))
    with b.loop(_VECTORS, "vector") as vector:
        rows = b.let(smaller(iota(lanes) + vector * lanes, block.rows - 1))  # spare lanes repeat the last row
        with b.loop(plan.columns, "column") as column:
            block.store_keys(rows, column, column * size + vector * lanes)
    with b.loop(plan.targets * _VECTORS) as vector:
        totals[vector * lanes] = Const(IDENTITIES[plan.aggregate], totals.dtype, lanes)

    next_word, next_test, none = b.cell(expr(0)), b.cell(expr(0)), int32.limits[1]
    with b.loop(plan.trees, "tree") as tree:
        leaves = [b.cell(Const(none, int32, lanes)) for _ in range(_VECTORS)]
        first_word = b.index(next_word.value)
        next_word.value = cast(trees[2 * tree], int64)
        with b.loop(b.index(next_word.value), "word", begin=first_word) as word:
            ruled_out = [b.cell(Const(0, int32, lanes)) for _ in range(_VECTORS)]
            first_test = b.index(next_test.value)
            next_test.value = cast(words[2 * word], int64)
            with b.loop(b.index(next_test.value), "test", begin=first_test, hot=True) as test:
                keys = block.keys.shifted(cast(tests[3 * test], int64) * size)
                threshold, on_left = tests[3 * test + 1], cast(tests[3 * test + 2], int32)
                for vector, bits in enumerate(ruled_out):
                    bits.value |= select(keys.load(vector * lanes, lanes) > threshold, on_left, 0)
            for leaf, bits in zip(leaves, ruled_out):
                own = _lowest_clear_bit(bits.value) + words[2 * word + 1]
                leaf.value = smaller(leaf.value, select(equal(bits.value, -1), none, own))
        first = block.first_target(trees, 2 * tree + 1)
        with b.loop(plan.width, "target") as target:
            values = block.table("swept_values").shifted(target)
            for vector, leaf in enumerate(leaves):
                place = (first + target) * size + vector * lanes
                totals[place] = block.combine(
                    totals.load(place, lanes), values.load(leaf.value * plan.width, lanes)
                )

    with b.loop(block.rows, "row") as row, b.loop(plan.targets, "target") as target:
        block.scores[row * plan.targets + target] = totals[target * size + row]


def _lowest_clear_bit(bits: Expr) -> Expr:
    """Few CPUs count zeros in vectors, but all convert to floats, and a lone bit's exponent is its place."""
    return ((bitcast(cast(~bits & (bits + 1), float32), int32) >> 23) & 255) - 127
