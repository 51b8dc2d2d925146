"""The GPU's side of a kernel: its blocks and threads, its memory and its errors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from tensmith.backends.cuda.gpus import MOST_THREADS, VECTOR_BYTES, WARP, gpu_of
from tensmith.backends.cuda.kernels.instructions import barrier, fence, special_register
from tensmith.backends.cuda.ptx import SHARED_ALIGNMENT, SHARED_MEMORY
from tensmith.base.dtypes import DType, boolean, int32, int64, pointer, uint8
from tensmith.base.errors import UnsupportedError
from tensmith.compiler.kernels.builder import Kernel, KernelBuilder, KernelRequest
from tensmith.ir.expr.scalar import Expr, Temp, equal, expr
from tensmith.ir.expr.size import Size, ceil_div, estimate, lift, round_up
from tensmith.ir.graph.node import Node, place_of
from tensmith.ir.loop.builder import Array
from tensmith.ir.loop.nodes import Geometry, Let
from tensmith.runtime.abi import ALIGNMENT
from tensmith.runtime.cuda.abi import MOST_PARAMETERS, State

BLOCK_THREADS = 256
LARGE = 1024  # what a symbolic size is taken to be, so that its kernel can fill the GPU


class GpuBuilder(KernelBuilder):
    """A kernel says once how it is launched: by `launch` or by `each_thread`."""

    buffer_alignment = VECTOR_BYTES

    def __init__(self, request: KernelRequest) -> None:
        super().__init__(request)
        self.gpu = gpu_of(self.target)
        self._state = Array(self.b, self.b.parameter("state", pointer), int64)
        self._call = self.b.parameter("call", int64)
        self._shared = Array(
            self.b, self.b.intrinsic(SHARED_MEMORY, (), pointer)[0], uint8, alignment=VECTOR_BYTES
        )
        self._workspace = Array(self.b, Temp("workspace", pointer), uint8, alignment=VECTOR_BYTES)
        self._workspace_bytes: Size = 0
        self._geometry = Geometry(1)
        self._blocks: Size = 1
        self.block: Size = 0
        self.thread: Size = 0  # within its block

    @property
    def state(self) -> Array:
        """The run's `State` record."""
        return self._state

    @property
    def threads(self) -> int:
        return self._geometry.threads

    def launch(self, blocks: Size, threads: int, resident: int = 1) -> tuple[Size, Size]:
        """Give the indices of this block and this thread. `resident` is as in `Geometry`."""
        assert threads % WARP == 0 and threads <= MOST_THREADS
        self._blocks, self._geometry = blocks, replace(self._geometry, threads=threads, resident=resident)
        self.block = 0 if blocks == 1 else special_register(self.b, "ctaid.x", "block", blocks)
        self.thread = special_register(self.b, "tid.x", "thread", threads)
        return self.block, self.thread

    @contextmanager
    def each_thread(self, count: Size, team: int = 1) -> Iterator[Size]:
        """Give each index below `count` to a thread, or to a `team` of them: a warp, or a whole block."""
        threads = team if team > WARP else self._threads_for(count * team)
        block, thread = self.launch(ceil_div(count, threads // team), threads)
        index = block * (threads // team) + thread // team
        with self.b.if_(expr(index) < count):
            yield 0 if count == 1 else self.b.index(expr(index), "index", count)

    def shared_memory(self, dtype: DType, count: int) -> Array:
        """Memory for this block alone, which starts in the first bank."""
        used = self._geometry.shared_bytes
        size = round_up(used + count * dtype.itemsize, SHARED_ALIGNMENT)
        assert isinstance(size, int)
        self._geometry = replace(self._geometry, shared_bytes=size)
        return self._shared.shifted(used).view(dtype)

    def workspace(self, dtype: DType, count: Size) -> Array:
        """Global memory that all blocks of this launch see."""
        array = self._workspace.shifted(self._workspace_bytes).view(dtype)
        self._workspace_bytes += round_up(count * dtype.itemsize, ALIGNMENT)
        return array

    @contextmanager
    def last_to_arrive(self, counter: Size, blocks: Size) -> Iterator[None]:
        """All threads of `blocks` blocks come here. The last block goes in, and sees what the others wrote.

        Each such set of blocks has its own `counter`, which is below `abi.COUNTERS`.
        """
        b, is_last = self.b, self.shared_memory(boolean, 1)
        counters = self._state.shifted(State.COUNTERS).view(int32)
        fence(b)
        barrier(b)
        with b.if_(equal(self.thread, 0)):
            is_last[0] = last = equal(counters.atomic("add", counter, 1, "monotonic") + 1, blocks)
            with b.if_(last):
                counters[counter] = 0
            fence(b)
        barrier(b)
        with b.if_(is_last[0]):
            yield

    def record_failure(self, code: int, value: Expr, limit: Expr) -> None:
        """Later kernels still run, so the record also says which call failed."""
        record = self._state
        with self.b.if_(equal(record.atomic("compare_exchange", State.CODE, code, "monotonic", 0), 0)):
            record[State.VALUE], record[State.LIMIT], record[State.CALL] = value, limit, self._call

    def finish(self, places: Mapping[Node, int]) -> Kernel:
        symbols, function = self._symbols(places), self.b.finish()
        workspace = [self._workspace.base] * (self._workspace_bytes != 0)
        sizes = [Temp("size", int64) for _ in symbols]
        addresses = (*self._addresses.values(), *workspace, self.output.base)
        parameters = (*function.parameters, *(x for x in addresses if isinstance(x, Temp)), *sizes)
        if len(parameters) > MOST_PARAMETERS:
            raise UnsupportedError(
                f"{place_of(self.group.root)}{self.group.root.op} has {len(addresses)} operands, and a GPU's "
                f"kernel takes at most {MOST_PARAMETERS} arguments"
            )
        body = (*map(Let, symbols, sizes), *function.body)
        return Kernel(
            replace(function, parameters=parameters, body=body, geometry=self._geometry),
            tuple((places[node], packing) for node, packing in self._addresses),
            tuple(map(lift, symbols)),
            self._blocks,
            0,
            tuple((places[node], message) for node, message in self._failures),
            self._workspace_bytes,
        )

    def _threads_for(self, total: Size) -> int:
        """Small blocks spread a little work over more multiprocessors."""
        threads = BLOCK_THREADS
        while threads > 2 * WARP and estimate(total, LARGE) < threads * self.gpu.multiprocessors:
            threads //= 2
        return threads
