"""How a block's warps share a tile of the scores, and which tile suits a problem."""

from dataclasses import dataclass

from tensmith.backends.cuda.gpus import WARP, gpu_of
from tensmith.backends.cuda.kernels.tensor_cores import MMA_K, MMA_M
from tensmith.base.dtypes import DType
from tensmith.base.target import KIB, Target
from tensmith.compiler.kernels.choices import Choices
from tensmith.compiler.kernels.heads import Heads
from tensmith.ir.expr.size import Size, ceil_div, estimate, minimum

WARPS = 4
THREADS = WARPS * WARP
ROW_LANES = 8  # that share a row of a float32 tile
UNROLLED_DEPTH = 128  # on tensor cores. A deeper head takes half of this in each trip of a loop

_WIDEST_SLICE = 128  # of the values. The sums of more columns would not fit in registers
_ROOMY_BYTES = 72 * KIB  # up to which two blocks or more fit on a large multiprocessor
_RESERVED_BYTES = KIB  # for what the block's reductions share


@dataclass(frozen=True)
class Tiling:
    """Warps that do not differ in their rows differ in their keys."""

    dtype: DType
    row_warps: int
    warp_rows: int
    keys: int
    depth: int  # padded with zeros, as is `width`
    width: int  # of one slice of the values
    slices: int

    @property
    def rows(self) -> int:
        return self.row_warps * self.warp_rows

    @property
    def key_warps(self) -> int:
        return WARPS // self.row_warps

    @property
    def warp_keys(self) -> int:
        return self.keys // self.key_warps

    @property
    def weight_pitch(self) -> int:
        """Only float32 weights pass through shared memory. An odd count of eights spreads them over banks."""
        return 0 if self.dtype.is_half else self.warp_keys | ROW_LANES

    @property
    def state_pitch(self) -> int:
        return self.width + ROW_LANES

    @property
    def shared_bytes(self) -> int:
        """The warps' last states take the place of the tiles."""
        operands = self.rows * self.depth + self.keys * (self.depth + self.width)
        tiles = (operands + WARPS * self.warp_rows * self.weight_pitch) * self.dtype.itemsize
        return max(tiles, WARPS * self.warp_rows * self.state_pitch * 4)

    def tiles(self, heads: Heads) -> Size:
        """How many tiles the result has."""
        return heads.groups * ceil_div(heads.rows, self.rows) * self.slices


def tilings(dtype: DType, depth: int, width: int, target: Target) -> list[Tiling]:
    """All that fit in shared memory: the tallest first, and of those the likeliest."""
    slices = -(-width // _WIDEST_SLICE)
    if dtype.is_half:
        depth = _round_up(depth, MMA_K if depth <= UNROLLED_DEPTH else UNROLLED_DEPTH // 2)
        width, fewest_keys, lower = _round_up(-(-width // slices), MMA_K), MMA_K, []
    else:
        depth, width = _round_up(depth, 8), _round_up(-(-width // slices), 4 * ROW_LANES)
        fewest_keys, lower = ROW_LANES, [(1, 8), (1, 4)]
    shapes = [(4, MMA_M), (2, MMA_M), (1, MMA_M), *lower]
    found = (Tiling(dtype, *shape, keys, depth, width, slices) for shape in shapes for keys in (64, 32))
    room = gpu_of(target).shared_kib * KIB - _RESERVED_BYTES
    fitting = (each for each in found if each.warp_keys >= fewest_keys and each.shared_bytes <= room)
    return sorted(fitting, key=lambda each: (-each.rows, max(each.shared_bytes, _ROOMY_BYTES)))


def choose_tilings(heads: Heads, dtype: DType, target: Target, choices: Choices) -> tuple[Tiling, ...]:
    """One tiling, or a low one and a tall one, between which symbolic sizes choose by `fills`."""
    options = tilings(dtype, estimate(heads.depth), estimate(heads.width), target)
    rows = min(heads.rows, MMA_M) if isinstance(heads.rows, int) else MMA_M
    low = min(options, key=lambda each: (each.rows < rows, abs(each.rows - rows)))
    tall = next((each for each in options if each.rows > low.rows and fills(each, heads, target) != 0), low)
    usual = (tall,) if tall is low or fills(tall, heads, target) == 1 else (low, tall)
    fixed = {f"{each.rows}x{each.keys}": (each,) for each in options if (each,) != usual}
    return choices.among("tile", {"usual": usual, **fixed})


def fills(tiling: Tiling, heads: Heads, target: Target) -> Size:
    """1 if every multiprocessor gets a tile and those are over half full, and otherwise 0."""
    enough = minimum(tiling.tiles(heads) // gpu_of(target).multiprocessors, 1)
    return minimum(enough, heads.rows // (tiling.rows // 2 + 1))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
