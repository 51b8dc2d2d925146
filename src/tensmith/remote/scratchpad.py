"""The allocator of a device's small fixed memory. The memory itself belongs to the device."""

from contextlib import ExitStack

from tensmith.base.errors import InputError
from tensmith.runtime.abi import SCRATCHPAD_ALIGNMENT as ALIGNMENT
from tensmith.runtime.executable import Executable


class Scratchpad:
    def __init__(self, size: int) -> None:
        self.size = size
        self._blocks: dict[int, int] = {}  # the end of each, by its offset

    def reserve(self, size: int, what: str) -> int:
        """The offset of the first gap that fits."""
        needed = max(size, 1)  # so that every block has an offset of its own
        offset = largest = 0
        for start, end in [*sorted(self._blocks.items()), (self.size, self.size)]:
            if offset + needed <= start:
                self._blocks[offset] = offset + needed
                return offset
            largest = max(largest, start - offset)
            offset = end + -end % ALIGNMENT
        raise InputError(
            f"{what} needs {size:,} bytes, which overflows the scratchpad: it holds {self.size:,}, "
            f"and its largest free block is {largest:,}"
        )

    def lend(self, executable: Executable, address: int, stack: ExitStack) -> None:
        """Give a model the tiles that it asks for, until `stack` closes. The memory starts at `address`."""
        if share := executable.manifest.scratchpad_bytes:
            what = f"the model, with a tile for each of {executable.threads} threads,"
            offset = self.reserve(share * executable.threads, what)
            stack.callback(self.free, offset)
            executable.use_scratchpad(address + offset)

    def free(self, offset: int) -> None:
        del self._blocks[offset]
