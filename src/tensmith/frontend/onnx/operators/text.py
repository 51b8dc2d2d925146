"""Counting n-grams of tokens, which are integers or strings."""

from collections.abc import Sequence

import numpy as np

from tensmith.base.dtypes import float32, int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.expr import size
from tensmith.ir.expr.formula import Formula, Tensor, all_of, compute, sum_over, when
from tensmith.ir.expr.scalar import Expr, cast, equal, less
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.evaluate import Array
from tensmith.ir.graph.node import Node, constant, op, require
from tensmith.ops import elementwise
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import add, minimum, mul
from tensmith.ops.indexing import gather
from tensmith.ops.movement import along, expand, pad_axis, reshaped, transpose
from tensmith.ops.precision import convert
from tensmith.ops.scatter import scatter_rows
from tensmith.ops.tables import looked_up


@op
def count_grams(tokens: Tensor, grams: Tensor, *, length: int, gaps: int) -> Formula:
    """`[grams, rows]`: how often each occurs in each row, with its tokens 1 to `gaps` apart."""
    rows, count = tokens.shape

    def element(gram: Size, row: Size) -> Expr:
        def occurs(skip: Size, start: Size) -> Expr:
            places = [start + j * (skip + 1) for j in range(length)]
            same = all_of([equal(tokens[row, place], grams[gram, j]) for j, place in enumerate(places)])
            return when(less(places[-1], count), cast(same, float32), 0)

        return sum_over((size.minimum(gaps, count), count), occurs)

    return compute(float32, (grams.shape[0], rows), element)


def _tally(counts: Node, tokens: Node, grams: Array, columns: Array, gaps: int) -> Node:
    """Adds each gram's occurrences to its column of `counts`, in time that does not grow with their number.

    A gram is followed through a trie, a token at a time: each level numbers the prefixes of one length.
    """
    (rows, count), width = tokens.shape, counts.shape[1]
    assert isinstance(width, int)
    words, spelled = np.unique(grams, return_inverse=True)
    spelled, unknown = spelled.reshape(grams.shape), len(words)
    numbered = pad_axis(
        looked_up(tokens, words, np.arange(unknown), unknown), scalar(unknown, int64), 1, 0, 1
    )
    steps = add(iota(count=size.minimum(gaps, count), dtype=int64), scalar(1, int64))
    found, prefixes = scalar(0, int64), np.zeros(len(grams), np.int64)
    for depth in range(grams.shape[1]):
        places = add(along(mul(steps, scalar(depth, int64)), 0, 2), iota(count=count, dtype=int64))
        following = gather(numbered, minimum(places, scalar(count, int64)), axis=1)
        keys, prefixes = np.unique(prefixes * (unknown + 1) + spelled[:, depth], return_inverse=True)
        found = add(mul(found, scalar(unknown + 1, int64)), following)
        found = looked_up(found, keys, np.arange(len(keys)), len(keys))
    found = looked_up(found, prefixes, columns, width)
    hits = convert(elementwise.less(found, scalar(width, int64)), float32)
    starts = along(mul(iota(count=rows, dtype=int64), scalar(width, int64)), 0, 3)
    return scatter_rows(counts, 2, add(starts, minimum(found, scalar(width - 1, int64))), hits, "sum")


def _by_column(weights: Sequence[float], columns: Sequence[int]) -> Array:
    """The weights are in the order of the pool."""
    require(len(weights) == len(columns), f"it has {len(weights)} weights for {len(columns)} ngram_indexes")
    ordered = np.zeros(max(columns) + 1)
    ordered[list(columns)] = weights
    if not np.array_equal(ordered[list(columns)], weights, equal_nan=True):
        raise UnsupportedError("n-grams that share a column must have one weight")
    return ordered


@converts("TfIdfVectorizer", refuses="n-grams that share a column and differ in weight")
def tf_idf_vectorizer(call: OnnxCall, x: Node) -> Node:
    strings = bool(call.string_operands)
    name = "pool_strings" if strings else "pool_int64s"
    require(name in call.attributes, f"its input needs the attribute {name!r}")
    pool = call.strings.ids(call[name]) if strings else np.array(call[name], np.int64)
    columns, starts = call["ngram_indexes"], call["ngram_counts"]
    require(x.rank in (1, 2) and min(columns) >= 0, "it needs one or two axes, and ngram_indexes from 0 up")
    tokens = reshaped(convert(x, int64), (x.shape[0] if x.rank == 2 else 1, x.shape[-1]))
    shape = max(columns) + 1, tokens.shape[0]
    counts, done = expand(scalar(0, float32), shape=shape[::-1] if strings else shape), 0
    for length, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool))), 1):
        require(len(pool[start:end]) % length == 0, f"its pool does not hold whole {length}-grams")
        grams = pool[start:end].reshape(-1, length)
        if len(grams) and call["min_gram_length"] <= length <= call["max_gram_length"]:
            gaps = 1 if length == 1 else call["max_skip_count"] + 1
            own = np.array(columns[done : done + len(grams)], np.int64)
            require(len(own) == len(grams), "it has fewer ngram_indexes than n-grams")
            if strings:
                counts = _tally(counts, tokens, grams, own, gaps)
            else:
                found = count_grams(tokens, constant(grams), length=length, gaps=gaps)
                counts = scatter_rows(counts, 1, constant(own), found, "sum")
        done += len(grams)
    counts = counts if strings else transpose(counts, order=(1, 0))
    mode = call.choice("mode", "TF", "IDF", "TFIDF")
    if mode == "IDF":
        counts = minimum(counts, scalar(1, float32))
    if mode != "TF" and call.get("weights"):
        counts = mul(counts, constant(_by_column(call["weights"], columns), float32))
    return reshaped(counts, (*x.shape[:-1], counts.shape[1]))
