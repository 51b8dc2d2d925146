"""The tensor cores' instruction, and what feeds it: asynchronous copies, swizzled tiles and `ldmatrix`.

A *word* is an int32 that holds two 16-bit floats, the first in its low half. In a fragment, lane `l` of the
warp has row `l // 4`, and columns `2 * (l % 4)` and the next, of each 8 by 8 matrix.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensmith.backends.cuda.gpus import VECTOR_BYTES
from tensmith.base.dtypes import DType, bfloat16, float32, int32
from tensmith.ir.expr.dots import Dot
from tensmith.ir.expr.scalar import Expr, Primitive, cast, expr, select, vector
from tensmith.ir.expr.size import Size
from tensmith.ir.loop.builder import Array, Builder

MMA_M, MMA_N, MMA_K = 16, 8, 16
BANKS_BYTES = 128  # a word in each of the 32 banks of shared memory


class TensorCoreDot(Dot):
    """Marks a product for `mma` in the type `right`. A `left` of float32 may be rounded to that."""

    @property
    def length(self) -> int:
        """Any depth will do, since copies fill the last step with zeros."""
        return 1


def tensor_core_dot(left: DType, right: DType) -> Dot:
    return TensorCoreDot(f"mma_{right}", left, right, float32)


def reinterpret(value: Expr, dtype: DType) -> Expr:
    """The same bytes as lanes of another type, which may be wider or narrower."""
    lanes, rest = divmod(value.lanes * value.dtype.itemsize, dtype.itemsize)
    assert rest == 0
    return value if value.dtype is dtype else Primitive("bitcast", (value,), dtype, lanes)


def pack_pair(first: Expr, second: Expr, dtype: DType) -> Expr:
    """Two floats, rounded to `dtype` by one instruction, as a word."""
    return reinterpret(cast(vector([first, second]), dtype), int32)


def mma(
    b: Builder, dtype: DType, left: Sequence[Expr], right: Sequence[Expr], sums: Sequence[Expr]
) -> tuple[Expr, ...]:
    """`sums + left @ right` for one warp: 16 by 16 times 16 by 8, in float16 or bfloat16, summed in float32.

    `left` is four words: the top left matrix, the bottom left, the top right and the bottom right. `right` is
    two, of its transpose: the first eight terms and the last. `sums` is two floats of the top and two of the
    bottom.
    """
    kind = "bf16" if dtype is bfloat16 else "f32.f32"
    return b.intrinsic(f"nvvm.mma.m16n8k16.row.col.{kind}", (*left, *right, *sums), *[float32] * 4)


def load_matrices(b: Builder, address: Expr, count: int = 4, *, transposed: bool = False) -> tuple[Expr, ...]:
    """One word of each of `count` 8 by 8 matrices in shared memory. Lane `8 * i + r` gives the address of row
    `r` of matrix `i`."""
    name = f"nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.b16.p3"
    return b.intrinsic(name, (address,), *[int32] * count)


def copy_async(
    b: Builder,
    to: Expr,
    source: Expr,
    valid: Expr | None = None,
    size: int = VECTOR_BYTES,
    *,
    reused: bool = False,
) -> None:
    """Start to copy 4, 8 or 16 aligned bytes from global to shared memory.

    Unless `valid`, nothing is read and they become zeros. What is `reused` by this block stays in L1.
    """
    name = f"nvvm.cp.async.{'ca' if reused or size < VECTOR_BYTES else 'cg'}.shared.global.{size}"
    if valid is None:
        b.intrinsic(name, (to, source))
    else:
        b.intrinsic(f"{name}.s", (to, source, select(valid, expr(size, int32), 0)))


def commit_copies(b: Builder) -> None:
    """Make a group of this thread's copies since the last."""
    b.intrinsic("nvvm.cp.async.commit.group")


def wait_for_copies(b: Builder, pending: int = 0) -> None:
    """Wait for all this thread's groups but the newest `pending`. Other threads' need a barrier too."""
    b.intrinsic("nvvm.cp.async.wait.group", (expr(pending, int32),))


@dataclass(frozen=True, eq=False)
class SwizzledTile:
    """A row-major matrix in shared memory, whose rows are whole chunks of 16 bytes.

    Each row has its chunks in another order, so that eight rows of one column of chunks lie in different
    banks, as do eight chunks in a row. Neither `ldmatrix` nor a copy then has a bank conflict.
    """

    memory: Array
    rows: int
    columns: int
    chunk_bytes: int = VECTOR_BYTES  # other sizes suit other readers

    @property
    def chunk(self) -> int:
        """How many elements stay together."""
        return self.chunk_bytes // self.memory.dtype.itemsize

    def stage(self, number: Size) -> SwizzledTile:
        """One of several such tiles that lie end to end."""
        return replace(self, memory=self.memory.shifted(number * self.rows * self.columns))

    def at(self, row: Size, column: Size) -> Array:
        """The memory from this element to the end of its chunk."""
        in_banks = BANKS_BYTES // self.chunk_bytes
        span = math.gcd(self.columns // self.chunk, in_banks)  # chunks that trade places
        chunk, turn = column // self.chunk, row // (in_banks // span) % span
        # What the swizzle leaves alone is added last, where its constant part becomes an immediate offset.
        moved = self.memory.shifted(
            self.memory.builder.index(expr(chunk % span) ^ expr(turn), "chunk") * self.chunk
        )
        return moved.shifted(row * self.columns + chunk // span * span * self.chunk + column % self.chunk)

    def address(self, row: Size, column: Size) -> Expr:
        return self.at(row, column).base

    def load_left(self, row: Size, column: Size, lane: Size, *, transposed: bool = False) -> tuple[Expr, ...]:
        """`mma`'s left operand, from the 16 by 16 square at this corner. If `transposed`, rows are terms."""
        return self._square(row, column, lane, down_first=not transposed, transposed=transposed)

    def load_right(
        self, row: Size, column: Size, lane: Size, *, transposed: bool = False
    ) -> tuple[Expr, ...]:
        """Two right operands in turn, from a square whose columns are terms (rows, if `transposed`)."""
        return self._square(row, column, lane, down_first=transposed, transposed=transposed)

    def _square(
        self, row: Size, column: Size, lane: Size, *, down_first: bool, transposed: bool
    ) -> tuple[Expr, ...]:
        fast, slow = lane // 8 % 2 * 8, lane // 16 * 8
        down, across = (fast, slow) if down_first else (slow, fast)
        address = self.address(row + down + lane % 8, column + across)
        return load_matrices(self.memory.builder, address, transposed=transposed)
