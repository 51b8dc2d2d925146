"""Settings of ONNX Runtime's shared arenas. Tensmith plans each model's memory, so they have no effect."""

from dataclasses import dataclass
from enum import IntEnum

__all__ = ["OrtAllocatorType", "OrtArenaCfg", "OrtMemType", "OrtMemoryInfo", "create_and_register_allocator"]


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    def __init__(self, *settings: object) -> None: ...


def create_and_register_allocator(memory: OrtMemoryInfo, arena: OrtArenaCfg | None = None, /) -> None: ...
