"""One operator at one shape, as a model and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

Fill = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Input:
    """In a shape such as `"n=1 64 t=100"`, the sizes with names are symbolic in the symbolic model."""

    shape: str
    fill: Fill = lambda random, shape: random.standard_normal(shape, np.float32)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(int(size.rpartition("=")[2]) for size in self.shape.split())

    def declared(self, symbolic: bool) -> list[int | str]:
        parts = (size.rpartition("=") for size in self.shape.split())
        return [name if name and symbolic else int(size) for name, _, size in parts]


def uniform(shape: str, low: float = 0, high: float = 1) -> Input:
    return Input(shape, lambda random, sizes: random.uniform(low, high, sizes).astype(np.float32))


def integers(shape: str, high: int, dtype: type = np.int64) -> Input:
    return Input(shape, lambda random, sizes: random.integers(high, size=sizes).astype(dtype))


def weight(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)


class Case:
    def __init__(self, node: str, note: str = "", outputs: str = "y", opset: int = 21, **operands) -> None:
        """`node` is in ONNX's text form. A string is a float input's shape, and numbers are constants."""
        self.operator, self._text, self._outputs = node.split("<")[0].split("(")[0], node, outputs
        self._opset = opset
        given = {name: Input(x) if isinstance(x, str) else x for name, x in operands.items()}
        self._inputs = {name: x for name, x in given.items() if isinstance(x, Input)}
        self._constants = {name: np.asarray(x) for name, x in given.items() if name not in self._inputs}
        self.name = f"{self.operator} {note}".strip()
        self.shape = "x".join(map(str, next(iter(self._inputs.values())).sizes))

    def feeds(self) -> dict[str, np.ndarray]:
        random = np.random.default_rng(0)
        return {name: x.fill(random, x.sizes) for name, x in self._inputs.items()}

    def model(self, symbolic: bool) -> onnx.ModelProto:
        helper, feeds = onnx.helper, self.feeds()
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(feeds[name].dtype), x.declared(symbolic)
            )
            for name, x in self._inputs.items()
        ]
        constants = [
            onnx.numpy_helper.from_array(x.astype(np.float32) if x.dtype == np.float64 else x, name)
            for name, x in self._constants.items()
        ]
        node = onnx.parser.parse_node(f"{self._outputs} = {self._text}")
        outputs = list(map(helper.make_empty_tensor_value_info, node.output))
        graph = helper.make_graph([node], self.operator, inputs, outputs, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self._opset)])
