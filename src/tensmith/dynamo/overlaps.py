"""A graph that writes an input is right only while its inputs overlap as they did when it was traced.

Dynamo has no guard for that, so each call of such a graph looks for itself.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from tensmith.dynamo.layouts import byte_span


class Overlaps:
    def __init__(self, examples: Sequence[Any]) -> None:
        self._places = [place for place, x in enumerate(examples) if _has_memory(x)]

    def among(self, arguments: Sequence[Any], written: Collection[int]) -> set[tuple[object, ...]]:
        """Describes each pair of tensors whose addresses interleave, and of which one is `written`."""
        found, reaching, furthest = set[tuple[object, ...]](), list[tuple[int, int, int]](), 0
        for span in sorted([_span(arguments[place], place) for place in self._places]):
            start, end, place = span
            if start >= furthest:
                reaching, furthest = [span], end
                continue
            reaching, furthest = [each for each in reaching if each[1] > start], max(furthest, end)
            for first, _, other in reaching:
                if start < end and (place in written or other in written):
                    x, y = arguments[other], arguments[place]
                    shares = torch._C._is_alias_of(x, y)
                    found.add((shares, other, place, start - first, _layout(x), _layout(y)))
            reaching.append(span)
        return found


def _has_memory(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_meta


def _span(x: Any, place: int) -> tuple[int, int, int]:
    start = x.data_ptr()
    return start, start + byte_span(x), place


def _layout(x: Any) -> object:
    return x.shape, x.stride(), x.storage_offset()
