"""Counting n-grams of integer tokens."""

import numpy as np

from tensmith.base.dtypes import float32, int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.expr import size
from tensmith.ir.expr.formula import Formula, Tensor, all_of, compute, sum_over, when
from tensmith.ir.expr.scalar import Expr, cast, equal, less
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, constant, op, require
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import minimum, mul
from tensmith.ops.movement import expand, reshaped, transpose
from tensmith.ops.precision import convert
from tensmith.ops.scatter import scatter_rows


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


@converts("TfIdfVectorizer", refuses="strings")
def tf_idf_vectorizer(call: OnnxCall, x: Node) -> Node:
    if call.get("pool_strings"):
        raise UnsupportedError("strings are not supported")
    pool, columns, starts = (
        np.array(call["pool_int64s"], np.int64),
        call["ngram_indexes"],
        call["ngram_counts"],
    )
    require(x.rank in (1, 2) and min(columns) >= 0, "it needs one or two axes, and ngram_indexes from 0 up")
    tokens = reshaped(convert(x, int64), (x.shape[0] if x.rank == 2 else 1, x.shape[-1]))
    counts, done = expand(scalar(0, float32), shape=(max(columns) + 1, tokens.shape[0])), 0
    for length, (start, end) in enumerate(zip(starts, (*starts[1:], len(pool))), 1):
        require(len(pool[start:end]) % length == 0, f"its pool does not hold whole {length}-grams")
        grams = pool[start:end].reshape(-1, length)
        if len(grams) and call["min_gram_length"] <= length <= call["max_gram_length"]:
            gaps = 1 if length == 1 else call["max_skip_count"] + 1
            found = count_grams(tokens, constant(grams), length=length, gaps=gaps)
            counts = scatter_rows(counts, 1, constant(columns[done : done + len(grams)], int64), found, "sum")
        done += len(grams)
    counts, mode = transpose(counts, order=(1, 0)), call.choice("mode", "TF", "IDF", "TFIDF")
    if mode == "IDF":
        counts = minimum(counts, scalar(1, float32))
    if mode != "TF" and call.get("weights"):
        counts = mul(counts, constant(call["weights"], float32))
    return reshaped(counts, (*x.shape[:-1], counts.shape[1]))
