"""Products with a weight that stays as it is stored: as low-precision floats, or quantised in blocks.

A weight is `[outputs, inputs]`. Quantised, each of its rows is bytes that hold the codes end to end, low bits
first. Each block of codes has a scale and perhaps a zero point, and stands for `(code - zero) * scale`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tensmith.base.dtypes import bfloat16, float16, float32, uint8
from tensmith.ir.expr.dots import Dot
from tensmith.ir.expr.formula import Formula, Tensor, compute, sum_over
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import Expr, cast, expr
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node, op, require, require_equal
from tensmith.ops.creation import scalar
from tensmith.ops.movement import pad_axis

FLOATS = (float32, float16, bfloat16)
CODE_BITS = (2, 4, 8)


@dataclass(frozen=True)
class Coding:
    bits: int
    block: int  # codes that share a scale
    has_zeros: bool = False  # otherwise the zero point is the middle code
    rounds: bool = False  # the other operand may be rounded to integers, block by block

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1


def coding_of(codes: Node, scales: Node, zeros: Node | None, bits: int, rounds: bool = False) -> Coding:
    require(bits in CODE_BITS, f"bits must be one of {CODE_BITS}, not {bits}")
    require(codes.dtype is uint8 and codes.rank > 0, f"the codes must be rows of uint8, but are {codes}")
    require(scales.dtype in FLOATS and scales.rank == codes.rank, f"the scales cannot be {scales}")
    count, blocks = codes.shape[-1] * (8 // bits), scales.shape[-1]
    require(isinstance(count, int) and isinstance(blocks, int), "the length of a row must be fixed")
    assert isinstance(count, int) and isinstance(blocks, int)
    require(blocks > 0 and count % blocks == 0, f"{count} codes cannot be split into {blocks} blocks")
    return Coding(bits, count // blocks, zeros is not None, rounds)


def _decoded(codes: Tensor, blocks: Sequence[Tensor], coding: Coding, row: Index, k: Size) -> Expr:
    shift = expr(k % coding.per_byte * coding.bits, uint8)
    code = codes[*row, k // coding.per_byte] >> shift & (1 << coding.bits) - 1
    place = (*row, k // coding.block)
    zero = cast(blocks[1][place], float32) if coding.has_zeros else coding.middle
    return (cast(code, float32) - zero) * blocks[0][place]


def _require_blocks(codes: Tensor, blocks: Sequence[Tensor], coding: Coding) -> None:
    for each, what in zip(blocks[: 1 + coding.has_zeros], ("scales", "zero points")):
        require(each.rank == codes.rank, f"the codes and the {what} differ in rank")
        for a, b in zip((*codes.shape[:-1], blocks[0].shape[-1]), each.shape):
            require_equal(a, b, f"the counts of rows or blocks in the codes and the {what}")


@op
def decode_blocks(codes: Tensor, *blocks: Tensor, coding: Coding) -> Formula:
    """The float32 rows that codes stand for. `blocks` are the scales, and any zero points."""
    _require_blocks(codes, blocks, coding)
    shape = (*codes.shape[:-1], codes.shape[-1] * coding.per_byte)
    return compute(float32, shape, lambda *i: _decoded(codes, blocks, coding, i[:-1], i[-1]))


class _Product(Formula):
    @cached_property
    def flops(self) -> Size:
        """Decoding is not counted, since rows share it."""
        return 2 * product((*self.shape, *self.reductions[0].extents))


@op
def linear(
    x: Tensor,
    weight: Tensor,
    *blocks: Tensor,
    coding: Coding | None = None,
    dot: Dot | None = None,
    in_order: bool = False,
) -> Formula:
    """`x @ weight.T` in float32. With an integer `dot`, the last operand is `round_blocks(x)`.

    Sums that are `in_order` have the same bits however many rows there are, as integer ones always do.
    """
    require(x.rank > 0 and weight.rank == 2, "it needs rows, and a weight with two axes")
    require(x.dtype is float32 or dot is not None, f"the rows must be float32, not {x.dtype}")
    if coding is None:
        require(weight.dtype in FLOATS, f"a weight with no scales cannot be {weight.dtype}")
    else:
        _require_blocks(weight, blocks, coding)
    depth = weight.shape[1] * (coding.per_byte if coding else 1)
    require_equal(x.shape[-1], depth, "the lengths of the rows and of the weight's rows")

    def element(*i: Size) -> Expr:
        def factor(k: Size) -> Expr:
            return _decoded(weight, blocks, coding, i[-1:], k) if coding else weight[i[-1], k]

        return sum_over((depth,), lambda k: x[*i[:-1], k] * factor(k))

    formula = compute(float32, (*x.shape[:-1], weight.shape[0]), element)
    return _Product(formula.shape, formula.axes, formula.body)


def quantized_linear(x: Node, codes: Node, scales: Node, zeros: Node | None, bits: int, rounds: bool) -> Node:
    """The rows of `x` may stop short of the end of the last block."""
    coding = coding_of(codes, scales, zeros, bits, rounds)
    missing = codes.shape[-1] * coding.per_byte - x.shape[-1] if x.rank else 0
    if isinstance(missing, int) and 0 < missing < coding.block:
        x = pad_axis(x, scalar(0, x.dtype), x.rank - 1, 0, missing)
    return linear(x, codes, *filter(None, (scales, zeros)), coding=coding)


def fills_words(node: Node) -> bool:
    """Whether a `linear` has work to do, and its weight's rows and blocks are whole 32-bit lanes."""
    weight, coding = node.inputs[1], node.attributes.get("coding")
    if 0 in (*weight.shape, *node.shape):
        return False
    if coding:
        return bool(coding.block * coding.bits % 32 == 0)
    return weight.dtype is not bfloat16 or weight.shape[1] % 2 == 0
