"""Chooses a block's tile, the stages of its pipeline and how many blocks share a sum.

The first choices come from a rough count of cycles, with rates from NVIDIA's descriptions of the A100 and the
H100. They affect speed alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.backends.cuda.gpus import VECTOR_BYTES, WARP
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.operands import Matrix
from tensmith.backends.cuda.kernels.gemm.problems import Problem
from tensmith.backends.cuda.kernels.tensor_cores import BANKS_BYTES, MMA_K
from tensmith.base.target import KIB
from tensmith.ir.expr.size import Size, at_most, ceil_div, estimate, maximum, minimum
from tensmith.runtime.cuda.abi import COUNTERS

ENOUGH_BLOCKS = 100  # to keep most of a large GPU busy
PRODUCTS_A_BLOCK = 250_000  # for which it is worth starting another, until there are enough
MOST_PLAIN_TERMS = 4096  # that one float32 total takes. Like terms leave it at worst 4e-5 off

_MOST_SHAPES = 10  # that the tuner is offered
_MOST_COPIES = 16  # that one thread makes in a step. Each may need registers for an address
_MOST_SPLITS = 128
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, _MOST_SPLITS)
_SYMBOLIC_ROWS = 512  # the most that unknown rows are taken to be, since a few must be fast too
_REGISTERS = 65536  # of a multiprocessor
_SPARE_REGISTERS = 24  # of a thread, since a spill costs more than another block gains
_FEWEST_REGISTERS = 128
_LATENCY = 600  # cycles, of a read that L2 serves
_L2_BYTES, _PEAK_L2_BYTES = 30, 56  # that a multiprocessor gets in a cycle, when all read and when few do


@dataclass(frozen=True)
class Tile:
    """A block's part of the result, and the terms that it takes in each step.

    A worker is a warp if there are tensor cores, and otherwise a thread. It sums one part of the tile,
    over one of `slices` shares of each step.
    """

    rows: int
    columns: int
    part_rows: int
    part_columns: int
    slices: int = 1
    depth: int = 0
    worker: int = 1  # threads

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.slices, self.rows // self.part_rows, self.columns // self.part_columns

    @property
    def threads(self) -> int:
        return self.slices * self.rows * self.columns // self.sums

    @property
    def sums(self) -> int:
        """That each thread holds."""
        return self.part_rows * self.part_columns // self.worker

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}/{self.part_rows}x{self.part_columns}/{self.slices}"


_WARP_TILES = (
    Tile(128, 256, 64, 64),
    Tile(128, 128, 64, 64),
    Tile(128, 128, 64, 32),
    Tile(128, 64, 64, 32),
    Tile(64, 128, 32, 64),
    Tile(64, 96, 32, 48),
    Tile(64, 64, 32, 32),
    Tile(32, 96, 32, 48, 2),
    Tile(128, 32, 32, 32),
    Tile(64, 32, 32, 16),
    Tile(64, 32, 32, 32, 2),
    Tile(32, 64, 32, 32, 2),
    Tile(32, 48, 32, 48, 4),
    Tile(32, 32, 16, 16),
    Tile(32, 32, 32, 32, 4),
    Tile(64, 16, 16, 16),
    Tile(16, 64, 16, 32, 2),
    Tile(16, 48, 16, 48, 4),
    Tile(16, 32, 16, 32, 4),
    Tile(16, 16, 16, 16, 2),
)
_THREAD_TILES = (
    Tile(128, 128, 8, 8),
    Tile(128, 64, 8, 8),
    Tile(64, 64, 8, 8, 2),
    Tile(64, 64, 8, 4),
    Tile(64, 64, 4, 4),
    Tile(64, 32, 4, 4),
    Tile(64, 32, 8, 4, 4),
    Tile(32, 64, 8, 4, 4),
    Tile(32, 32, 4, 4, 2),
    Tile(32, 32, 8, 4, 8),
    Tile(64, 16, 4, 2),
    Tile(32, 8, 2, 1),
    Tile(16, 32, 4, 4, 4),
    Tile(16, 16, 4, 2, 4),
    Tile(4, 32, 4, 4, 8),
    Tile(1, 32, 1, 4, 8),
)


@dataclass(frozen=True, eq=False)
class Plan:
    problem: Problem
    tile: Tile
    stages: int = 2
    splits: Size = 1

    @property
    def tiles(self) -> Size:
        p, tile = self.problem, self.tile
        return p.batches * ceil_div(p.rows, tile.rows) * ceil_div(p.columns, tile.columns)

    @property
    def blocks(self) -> Size:
        return self.tiles * self.splits

    @property
    def steps(self) -> Size:
        return ceil_div(self.problem.depth, self.tile.depth)

    @property
    def is_long(self) -> bool:
        """Whether one total would take too many terms."""
        shares = self.tile.slices * (self.splits if isinstance(self.splits, int) else 1)
        return self.problem.total.is_float and not at_most(self.problem.depth, MOST_PLAIN_TERMS * shares)

    @property
    def sides(self) -> tuple[tuple[Matrix, int], tuple[Matrix, int]]:
        """Each operand, and how many of its lines a tile has."""
        return (self.problem.left, self.tile.rows), (self.problem.right, self.tile.columns)

    def copy_width(self, matrix: Matrix, lines: int) -> int:
        most = VECTOR_BYTES // self.problem.staged_type(matrix).itemsize
        return min(matrix.width, most, self.tile.depth if matrix.by_depth else lines)

    def is_async(self, matrix: Matrix, lines: int) -> bool:
        """Whether an operand can go to shared memory without passing through registers."""
        same = matrix.is_stored and matrix.dtype is self.problem.staged_type(matrix)
        return same and self.copy_width(matrix, lines) * matrix.dtype.itemsize >= 4

    def copies_of(self, matrix: Matrix, lines: int) -> int:
        """That one thread makes in a step."""
        return -(-lines * self.tile.depth // (self.copy_width(matrix, lines) * self.tile.threads))

    @property
    def copies(self) -> int:
        return sum(self.copies_of(*side) for side in self.sides)

    @property
    def stage_bytes(self) -> int:
        return sum(lines * self.tile.depth * self.problem.staged_type(x).itemsize for x, lines in self.sides)

    @property
    def shared_bytes(self) -> int:
        """The sums take over the pipeline's memory."""
        tile = self.tile
        return max(
            self.stages * self.stage_bytes,
            tile.slices * tile.rows * tile.columns * self.problem.total.itemsize,
        )

    @property
    def registers(self) -> int:
        """About how many a thread needs."""
        words = self.problem.total.itemsize // 4
        held = self.tile.sums * words * (2 if self.is_long else 1)
        copying = sum(
            self.copies_of(x, lines) * ((2 if x.is_affine else 5) + (0 if self.is_async(x, lines) else 5))
            for x, lines in self.sides
        )
        return held + min(self.tile.sums * words, 48) + copying + 32


def choose_plan(kernel: GpuBuilder, problem: Problem) -> Plan:
    room = kernel.target.l1_bytes - KIB  # which leaves some for a flag
    plans = [_with_splits(kernel, _with_stages(plan, room)) for plan in _candidates(problem)]
    plans = [plan for plan in plans if plan.shared_bytes <= room and plan.registers <= 248]
    plan = kernel.choices.among("tile", {str(plan.tile): plan for plan in _shortlist(kernel, plans)})
    stages = [n for n in (2, 3, 4, 6) if n * plan.stage_bytes <= room and not at_most(plan.steps, n - 2)]
    plan = replace(plan, stages=kernel.choices.number("stages", plan.stages, *stages))
    if not isinstance(plan.tiles * plan.steps, int):
        return replace(
            plan, splits=kernel.choices.among("splits", {"as needed": _needed_splits(plan), "1": 1})
        )
    assert isinstance(plan.splits, int)
    splits = [n for n in _possible_splits(plan) if n <= 4 * plan.splits and (n & n - 1) == 0]
    return replace(plan, splits=kernel.choices.number("splits", plan.splits, *splits))


def _shortlist(kernel: GpuBuilder, plans: Sequence[Plan]) -> list[Plan]:
    """The best shape at each depth, and then the next shapes at their best."""
    ranks = {plan: _rank(kernel, plan) for plan in plans}
    best = min(plans, key=ranks.__getitem__)
    by_shape: dict[Tile, list[Plan]] = {}
    for plan in sorted(plans, key=lambda plan: ranks[plan][1]):
        by_shape.setdefault(replace(plan.tile, depth=0), []).append(plan)
    others = [depths[0] for depths in by_shape.values()]
    return [best, *by_shape[replace(best.tile, depth=0)], *others[:_MOST_SHAPES]]


def _candidates(problem: Problem) -> Iterator[Plan]:
    worker, unit = (WARP, MMA_K) if problem.half else (1, VECTOR_BYTES // problem.total.itemsize)
    for shape in _WARP_TILES if problem.half else _THREAD_TILES:
        for depth in (16, 32, 64, 128) if problem.half else (2 * unit, 4 * unit, 8 * unit, 16 * unit):
            plan = Plan(problem, replace(shape, depth=depth, worker=worker))
            unrolled = plan.tile.sums * depth // shape.slices
            is_small = unrolled <= (8192 if problem.half else 1024) and plan.copies <= _MOST_COPIES
            if depth % (unit * shape.slices) == 0 and is_small:
                yield plan


def resident_blocks(kernel: GpuBuilder, plan: Plan) -> int:
    """How many to ask room for. Left to itself, `ptxas` takes all the registers that one block may have."""
    wanted = -(-_likely_tiles(plan) * estimate(plan.splits) // kernel.gpu.multiprocessors)
    registers = max(plan.registers + _SPARE_REGISTERS, _FEWEST_REGISTERS)
    return max(min(_fitting_blocks(kernel, plan, registers), wanted), 1)


def _fitting_blocks(kernel: GpuBuilder, plan: Plan, registers: int) -> int:
    by_memory = (kernel.target.l1_bytes + KIB) // (plan.shared_bytes + KIB)  # the driver keeps 1 KiB of each
    return min(by_memory, _REGISTERS // (registers * plan.tile.threads))


def _with_stages(plan: Plan, room: int) -> Plan:
    """As many as leave room for a second block, but three if they fit at all."""
    stages = max(min(room // 2 // plan.stage_bytes, 4), min(room // plan.stage_bytes, 3))
    return replace(plan, stages=max(min(stages, estimate(plan.steps) + 1), 2))


def _possible_splits(plan: Plan) -> list[int]:
    tiles, steps = _likely_tiles(plan), estimate(plan.steps)
    return [n for n in _SPLITS if n == 1 or (n <= steps and tiles * n <= 4 * ENOUGH_BLOCKS <= COUNTERS)]


def _with_splits(kernel: GpuBuilder, plan: Plan) -> Plan:
    if not isinstance(plan.tiles * plan.steps, int):
        return plan
    return min(
        (replace(plan, splits=n) for n in _possible_splits(plan)), key=lambda each: _rank(kernel, each)
    )


def _needed_splits(plan: Plan) -> Size:
    """For sizes that only a call knows. There are fewer than `ENOUGH_BLOCKS` tiles if this is over 1."""
    p = plan.problem
    wanted = minimum(p.batches * maximum(p.rows, 16) * p.columns * p.depth // PRODUCTS_A_BLOCK, ENOUGH_BLOCKS)
    return maximum(minimum(ceil_div(wanted, maximum(plan.tiles, 1)), plan.steps), 1)


def _likely_tiles(plan: Plan) -> int:
    p, tile = plan.problem, plan.tile
    rows = p.rows if isinstance(p.rows, int) else min(_likely(p.rows, _SYMBOLIC_ROWS), _SYMBOLIC_ROWS)
    return _likely(p.batches, 2) * -(-rows // tile.rows) * -(-_likely(p.columns, 256) // tile.columns)


def _likely(size: Size, typical: int) -> int:
    """Positive, even for a size such as `n - 5000`, whose symbol must be far from typical."""
    return guess if (guess := estimate(size, typical)) > 0 else typical


def _rank(kernel: GpuBuilder, plan: Plan) -> tuple[bool, float]:
    """A large product must fill the GPU, whatever the count of cycles says."""
    p, enough = plan.problem, min(ENOUGH_BLOCKS, kernel.gpu.multiprocessors)
    work = p.batches * p.rows * p.columns * p.depth
    if isinstance(work, int):
        starves = work >= ENOUGH_BLOCKS * PRODUCTS_A_BLOCK and not at_most(enough, plan.blocks)
    else:
        starves = plan.tile.rows * plan.tile.columns * plan.tile.depth > PRODUCTS_A_BLOCK
    return starves, _cycles(kernel, plan)


def _cycles(kernel: GpuBuilder, plan: Plan) -> float:
    """Of the busiest multiprocessor."""
    tile, splits, count = plan.tile, estimate(plan.splits), kernel.gpu.multiprocessors
    area, blocks = tile.rows * tile.columns, _likely_tiles(plan) * splits
    each = -(-blocks // count)
    resident = max(min(_fitting_blocks(kernel, plan, plan.registers), each), 1)
    rounds, fetched = -(-each // resident), min(_PEAK_L2_BYTES, _L2_BYTES * each * count / blocks)
    step = _step_cycles(kernel, plan, fetched) * (
        1 + WARP / (tile.threads * resident)
    )  # few warps leave gaps
    in_flight = plan.stages - 1 if all(plan.is_async(*side) for side in plan.sides) else 1
    loop = -(-_likely(plan.steps, 256) // splits) * max(each * step, rounds * _LATENCY / in_flight)
    ends = each * area * (tile.slices + 2) / 32 + rounds * _LATENCY * (2 + area / tile.threads / 16)
    return loop + ends + (splits > 1) * (5 * _LATENCY + (each + splits) * area * 4 / _L2_BYTES)


def _step_cycles(kernel: GpuBuilder, plan: Plan, fetched: float) -> float:
    """Arithmetic, shared memory and L2, of which `fetched` bytes arrive in a cycle, mostly overlap."""
    p, tile, warps = plan.problem, plan.tile, plan.tile.threads // WARP
    products = (1024 if p.half else 64) * (2 if kernel.gpu.capability >= 90 else 1)  # in a cycle
    left, right = (p.staged_type(matrix).itemsize for matrix in (p.left, p.right))
    readers = warps if p.half else tile.threads / 2  # lanes that read the same address share a cycle
    reads = readers * (tile.part_rows * left + tile.part_columns * right) * tile.depth / tile.slices
    arithmetic = tile.rows * tile.columns * tile.depth / products
    units = arithmetic, (reads + plan.stage_bytes) / BANKS_BYTES, plan.stage_bytes / fetched
    return max(units) + (sum(units) - max(units)) / 4 + 2 * warps * plan.copies + 20
