"""ONNX Runtime takes any object where it wants a string, such as a missing value in a pandas column."""

from collections.abc import Iterable, Mapping

import numpy as np
from onnx import TensorProto, ValueInfoProto


def as_text(feeds: Mapping[str, object], inputs: Iterable[ValueInfoProto]) -> dict[str, object]:
    """The feeds of string inputs that hold other objects, with each of those put through `str`."""
    changed: dict[str, object] = {}
    for value in inputs:
        feed = feeds.get(value.name)
        is_text = value.type.tensor_type.elem_type == TensorProto.STRING
        if not (is_text and isinstance(feed, np.ndarray) and feed.dtype == object):
            continue
        if not all(isinstance(item, str | bytes) for item in feed.flat):
            texts = (item if isinstance(item, str | bytes) else str(item) for item in feed.flat)
            changed[value.name] = np.fromiter(texts, object, feed.size).reshape(feed.shape)
    return changed
