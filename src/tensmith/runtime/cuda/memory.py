"""Memory on a GPU and pinned on the host: blocks with one owner, staging for a run, and a stream's pool."""

from contextlib import suppress
from typing import Any

from tensmith.base.resources import Resource
from tensmith.runtime.cuda.gpu import OUT_OF_MEMORY, DriverError, Gpu, bindings, call
from tensmith.runtime.device import Refusal
from tensmith.runtime.failures import amount

ALIGNMENT = 256  # the driver's own
LARGE_BYTES = 32 << 20  # more than this is given back as soon as it looks like a one-off
ONE_OFF_RATIO = 4
_MOST_BYTES = 1 << 62

_HELD: dict[object, tuple[int, int]] = {}  # the GPU and the bytes of each block


def refusal(gpu: Gpu, asked: int, pooled: int = 0) -> Refusal:
    """`pooled` is what the run's pool holds."""
    held = pooled + sum(size for ordinal, size in _HELD.copy().values() if ordinal == gpu.ordinal)
    text = f"cuda:{gpu.ordinal} is out of memory: {asked:,} bytes were asked for, and Tensmith held {held:,}"
    with suppress(DriverError):
        free, total = call("cuMemGetInfo")
        text += f"; {amount(free)} of {amount(total)} was free"
    return Refusal(text)


class Block:
    """Failure is a `Refusal`."""

    def __init__(self, gpu: Gpu, size: int, pinned: bool = False) -> None:
        self.size, token, size = size, object(), min(max(size, 1), _MOST_BYTES)
        try:
            address = int(call("cuMemHostAlloc", size, 0) if pinned else call("cuMemAlloc", size))
        except DriverError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            raise (Refusal(f"the host cannot pin {size:,} bytes") if pinned else refusal(gpu, size)) from None

        def release() -> None:
            _HELD.pop(token)
            gpu.release("cuMemFreeHost" if pinned else "cuMemFree", address)

        self.address, _HELD[token] = address, (gpu.ordinal, 0 if pinned else size)
        self.close = Resource("pinned buffers" if pinned else "gpu buffers", release).close


class Staging:
    """Memory for one run at a time. A run that asks for what the last did gets the same addresses."""

    def __init__(self, gpu: Gpu, pinned: bool = False) -> None:
        self._gpu, self._pinned = gpu, pinned
        self._blocks: list[Block] = []
        self._next = self._end = self._used = self._last_use = 0
        self._usual = 0  # what one block should hold, unless the last run was a one-off

    @property
    def size(self) -> int:
        return sum(block.size for block in self._blocks)

    def take(self, size: int) -> int:
        size += -size % ALIGNMENT
        if size > self._end - self._next or not self._blocks:
            spare = (
                0 if self._blocks else self._usual + self._usual // 4 // ALIGNMENT * ALIGNMENT
            )  # room to grow
            self._blocks.append(block := Block(self._gpu, max(size, spare), self._pinned))
            self._next, self._end = block.address, block.address + block.size
        self._next, self._used = self._next + size, self._used + size
        return self._next - size

    def reset(self) -> None:
        """Once the GPU has finished with it."""
        usual, self._last_use, self._used = min(self._used, self._last_use), self._used, 0
        self._usual = self._last_use if self._last_use <= max(LARGE_BYTES, ONE_OFF_RATIO * usual) else 0
        if len(self._blocks) == 1 and self._blocks[0].size <= max(LARGE_BYTES, ONE_OFF_RATIO * usual):
            self._next = self._blocks[0].address
        else:
            self._release()

    def close(self) -> None:
        self._used = self._last_use = self._usual = 0
        self._release()

    def _release(self) -> None:
        while self._blocks:
            self._blocks.pop().close()


class Pool:
    """Allocates in a stream's order, and keeps what is freed until a trim. Allocations may outlive it."""

    def __init__(self, gpu: Gpu) -> None:
        cuda, self._gpu = bindings(), gpu
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.ordinal
        self.handle = call("cuMemPoolCreate", properties)
        self._resource = gpu.own("pools", "cuMemPoolDestroy", self.handle)
        try:
            call(
                "cuMemPoolSetAttribute",
                self.handle,
                _attribute("RELEASE_THRESHOLD"),
                cuda.cuuint64_t(2**64 - 1),
            )
        except BaseException:
            self._resource.close()
            raise

    def allocate(self, size: int, stream: int) -> int:
        try:
            return int(call("cuMemAllocFromPoolAsync", min(size, _MOST_BYTES), self.handle, stream))
        except DriverError as error:
            raise self.refusal(size) if error.code == OUT_OF_MEMORY else error from None

    def refusal(self, size: int) -> Refusal:
        reserved = call("cuMemPoolGetAttribute", self.handle, _attribute("RESERVED_MEM_CURRENT"))
        return refusal(self._gpu, size, int(reserved))

    def trim(self) -> None:
        self._gpu.release("cuMemPoolTrimTo", self.handle, 0)

    def close(self) -> None:
        self.trim()
        self._resource.close()


def _attribute(name: str) -> Any:
    return getattr(bindings().CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")
