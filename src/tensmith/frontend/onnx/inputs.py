"""A model's inputs: their declared sizes, and the sizes that the user pins."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tensmith.base.dtypes import DType
from tensmith.base.errors import InputError, TensmithError, UnsupportedError
from tensmith.frontend.onnx.protos import ValueInfoProto
from tensmith.frontend.onnx.values import container_input, declared_form
from tensmith.frontend.pins import Declared, Pins, pinned_shape, pinned_sizes
from tensmith.ir.expr.size import symbol
from tensmith.ir.graph.evaluate import Array
from tensmith.ir.graph.node import Node, placeholder, require

# Exporters write these for "any size", with no promise that two of them are equal.
ANONYMOUS_SIZES = ("", "?", "*", "None", "-1")


def import_inputs(values: Sequence[ValueInfoProto], defaults: Mapping[str, Array], pins: Pins) -> list[Node]:
    if not isinstance(pins, Mapping):
        raise InputError(f"shapes must map names to shapes or sizes, but is {pins!r}")
    taken = {dimension.dim_param for value in values for dimension in value.type.tensor_type.shape.dim}
    dtypes: dict[str, DType] = {}
    shapes: dict[str, Declared | None] = {}
    inputs: dict[str, Node] = {}
    for value in values:
        try:
            require(isinstance(value.name, str) and value.name != "", "its name is not valid")
            require(value.name not in dtypes, "it is declared twice")
            dtypes[value.name] = (form := declared_form(value.type)).dtype
            if form.is_tensor:
                shapes[value.name] = _declaration(value, form.dtype, defaults.get(value.name), taken)
            else:
                inputs[value.name] = container_input(value.name, form)
        except TensmithError as error:
            raise type(error)(f"input {value.name!r}: {error}") from None
    pinned = pinned_sizes(shapes, pins)
    for name, shape in shapes.items():
        if shape is None:
            if name not in pins:
                raise UnsupportedError(f"input {name!r} has no declared rank: give its shape in `shapes`")
            shape = pinned_shape(name, pins[name])
        sizes = tuple(size if isinstance(size, int) else pinned.get(size, symbol(size)) for size in shape)
        if (default := defaults.get(name)) is not None:  # it is stored with its shape, which a feed must have
            sizes = tuple(size if isinstance(size, int) else n for size, n in zip(sizes, default.shape))
            default = default if sizes == default.shape else None
        inputs[name] = placeholder(name, dtypes[name], sizes, default)
    return [inputs[value.name] for value in values]


def as_donated(node: Node) -> Node:
    """Marks an input for the operators that act differently when it is also their output's buffer."""
    return replace(node, attributes={"donated": True})


def is_donated(node: Node) -> bool:
    return "donated" in node.attributes


def _declaration(
    value: ValueInfoProto, dtype: DType, default: Array | None, taken: set[str]
) -> Declared | None:
    shape = _declared_shape(value, taken) if value.type.tensor_type.HasField("shape") else None
    if default is not None:
        shape = default.shape if shape is None else shape
        fits = len(shape) == default.ndim and all(
            isinstance(size, str) or size == extent for size, extent in zip(shape, default.shape)
        )
        require(
            fits and default.dtype == dtype.numpy,
            f"it is {dtype}{list(shape)}, but its initializer is {default.dtype}{list(default.shape)}",
        )
    return shape


def _declared_shape(value: ValueInfoProto, taken: set[str]) -> Declared:
    shape: list[int | str] = []
    for axis, dimension in enumerate(value.type.tensor_type.shape.dim):
        if dimension.HasField("dim_value") and dimension.dim_value >= 0:
            shape.append(dimension.dim_value)
        elif isinstance(dimension.dim_param, str) and dimension.dim_param not in ANONYMOUS_SIZES:
            shape.append(dimension.dim_param)
        else:
            name = f"{value.name}_{axis}"
            while name in taken:
                name += "_"
            taken.add(name)
            shape.append(name)
    return tuple(shape)
