"""Turns Python's values into the VM's, and back. Chains of closures can be deeper than Python's stack."""

import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.base.errors import InputError
from tensmith.base.os import free
from tensmith.runtime import abi
from tensmith.runtime.abi import DONATED, DTYPE_NAMES, IMMORTAL, SLOT_BYTES, Block, Kind
from tensmith.runtime.conversion import Converter
from tensmith.runtime.donation import unwritable
from tensmith.runtime.memory import BYTES_FROM_ONE, WORDS, address_of
from tensmith.runtime.signature import Shape, shape_text
from tensmith.runtime.values import Closure, Value

_ADOPTED_BYTES = 256 * 1024  # a result this large keeps its block, and is not copied
# Plain integers, which are several times faster to look up than members of an enum.
_KIND, _COUNT, _TAG, _DATA, _REFERENCES, _ITEMS = map(int, abi.Value)
_TENSOR, _TUPLE, _CLOSURE = int(Kind.TENSOR), int(Kind.TUPLE), int(Kind.CLOSURE)
_DATA_TO_REFERENCES, _DATA_TO_ITEMS = _REFERENCES - _DATA, _ITEMS - _DATA
_BLOCK_BYTES = Block.BYTES - Block.VALUE  # counted from the value


class Slot:
    """A place for a value of some type, with the name that errors call it by."""

    def __init__(self, entry: Mapping[str, Any], name: str) -> None:
        self.name = name
        self.function: str | None = entry.get("function")
        self.fields = [Slot(field, f"{name}[{i}]") for i, field in enumerate(entry.get("fields", ()))]
        self.converter = Converter(name, TENSOR_DTYPES[entry["dtype"]]) if "dtype" in entry else None
        self.shape: list[int | str] = entry.get("shape", [])
        self.tag = DTYPE_NAMES.index(entry["dtype"]) if self.converter else 0


class Procedure:
    def __init__(self, name: str, function: Mapping[str, Any]) -> None:
        self.name, entry = name, function["procedure"]
        self.entry: int = entry["entry"]
        self.position: int = entry["position"]
        self.type: str = entry["type"]
        self.sizes: int = entry["sizes"]
        self.captures = [Slot(each, each["name"]) for each in entry["captures"]]
        # What the host passes: the closure, and then the arguments.
        self.slots = [Slot({"function": self.type}, name), *(Slot(x, x["name"]) for x in entry["parameters"])]
        converters = [slot.converter for slot in self.slots if slot.converter]
        flat = len(converters) == len(self.slots) - 1 and not self.captures
        self.converters = converters if flat else None  # if it takes only tensors, and captures none
        tensors = (each for each in function.get("inputs", ()) if "kind" not in each)
        self.donated = [place for place, each in enumerate(tensors) if each.get("donated")]  # in `arrays`


@dataclass(slots=True)
class Packed:
    """A tuple in the host's memory, which the VM takes as the frame that makes the first call."""

    words: "array[int]"
    arrays: Sequence[NDArray[Any]]  # must stay alive until the call ends
    places: list[int]  # the word that holds each one's address
    shapes: list[Shape]
    closure: object
    closure_address: int

    def refill(self, arrays: Sequence[NDArray[Any]]) -> bool:
        """Describe other dense arrays, unless their ranks differ."""
        words, self.arrays = self.words, arrays
        for position, (tensor, place, old) in enumerate(zip(arrays, self.places, self.shapes)):
            words[place] = address_of(tensor)
            if (shape := tensor.shape) != old:
                if len(shape) != len(old):
                    return False
                self.shapes[position] = shape
                for word, size in enumerate(shape, place + _DATA_TO_ITEMS):
                    words[word] = size
        words[_ITEMS] = self.closure_address
        return True

    def donate(self, donated: Sequence[int]) -> dict[int, NDArray[Any]]:
        """Let the next call write those of these arrays that it safely can. Gives them by their values."""
        words, arrays, places = self.words, self.arrays, self.places
        refused = unwritable(donated, arrays, [words[place] for place in places])
        lent, base = {}, words.buffer_info()[0] - SLOT_BYTES * _DATA
        for position in donated:
            place = places[position]
            if position in refused:
                words[place + _DATA_TO_REFERENCES] = IMMORTAL
            else:
                words[place + _DATA_TO_REFERENCES] = DONATED
                lent[base + SLOT_BYTES * place] = arrays[position]
        return lent


class Marshaller:
    """For the values of one artifact."""

    def __init__(self, manifest: Mapping[str, Any]) -> None:
        self.procedures = {
            name: Procedure(name, function)
            for name, function in manifest["functions"].items()
            if "procedure" in function
        }
        self.by_position = {procedure.position: procedure for procedure in self.procedures.values()}

    def pack(self, procedure: Procedure, values: Sequence[object]) -> Packed:
        """A call's closure and arguments."""
        slots = procedure.slots
        words = [_TUPLE, len(values), 0, 0, IMMORTAL, *[0] * len(values)]
        pending = [*zip(range(_ITEMS, len(words)), slots, values)]  # each with the word that points to it
        arrays, places, closures = [], [], dict[int, int]()
        for place, slot, value in pending:
            words[place] = start = len(words)
            if converter := slot.converter:
                arrays.append(tensor := converter.dense(value))
                if tensor.ndim != len(slot.shape):
                    raise _wrong_rank(slot, tensor)
                places.append(start + _DATA)
                words += (_TENSOR, tensor.ndim, slot.tag, address_of(tensor), IMMORTAL, *tensor.shape)
                continue
            if slot.function is None:
                if not isinstance(value, tuple | list) or len(value) != len(slot.fields):
                    raise InputError(f"input '{slot.name}' must be a tuple of {len(slot.fields)} values")
                inner, items = slot.fields, value
                words += (_TUPLE, len(items), 0, 0, IMMORTAL, *[0] * len(items))
            else:
                procedure = self._procedure_of(slot, value)
                assert isinstance(value, Closure)
                words[place] = closures.setdefault(id(value), start)
                if words[place] != start:
                    continue
                inner, items = procedure.captures, value.captures
                words += (_CLOSURE, len(items) + len(value.sizes), procedure.position, 0, IMMORTAL)
                words += [0] * len(items) + [(2 * size + 1 ^ 2**63) - 2**63 for size in value.sizes]
            pending += zip(range(start + _ITEMS, len(words)), inner, items)
        packed = array("q", words)
        base = packed.buffer_info()[0]
        for place, _, _ in pending:
            packed[place] = base + SLOT_BYTES * words[place]
        return Packed(packed, arrays, places, [each.shape for each in arrays], values[0], packed[_ITEMS])

    def _procedure_of(self, slot: Slot, value: object) -> Procedure:
        if not isinstance(value, Closure):
            raise InputError(f"input '{slot.name}' must be a function, not a {type(value).__name__}")
        procedure = self.procedures.get(value.function)
        if not procedure or (len(value.captures), len(value.sizes)) != (
            len(procedure.captures),
            procedure.sizes,
        ):
            raise InputError(f"input '{slot.name}' is a function of another program")
        if procedure.type != slot.function:
            raise InputError(f"input '{slot.name}' must be {slot.function}, but is {procedure.type}")
        return procedure

    def unpack(
        self,
        address: int,
        adopted: list[NDArray[Any]] | None = None,
        lent: dict[int, NDArray[Any]] | None = None,
    ) -> Value:
        """A copy of a value. Given `adopted`, large tensors keep their blocks and are added to that list,
        which must outlive the sweep. Each of the arrays that were `lent` is given back once."""
        if lent and address in lent:
            return lent.pop(address)
        kind, count = WORDS[(start := address // SLOT_BYTES) + _KIND], WORDS[start + _COUNT]
        if kind == _TENSOR:
            return _copy_tensor(address, adopted)
        if kind == _TUPLE:  # it nests only as deep as its type
            items = WORDS[start + _ITEMS : start + _ITEMS + count]
            return tuple(
                [lent.pop(x) if lent and x in lent else self.unpack(x, adopted, lent) for x in items]
            )
        return self._unpack_closure(address, adopted)

    def _unpack_closure(self, address: int, adopted: list[NDArray[Any]] | None) -> Value:
        groups: dict[int, Value] = {}
        stack = [address]
        while stack:
            start = stack[-1] // SLOT_BYTES
            items = WORDS[start + _ITEMS : start + _ITEMS + WORDS[start + _COUNT]].tolist()
            inner = [item for item in items if not item & 1]
            if waiting := [x for x in inner if x not in groups and WORDS[x // SLOT_BYTES + _KIND] != _TENSOR]:
                stack += waiting
            elif (group := stack.pop()) not in groups:
                values = tuple([groups[x] if x in groups else _copy_tensor(x, adopted) for x in inner])
                if WORDS[start + _KIND] == _TUPLE:
                    groups[group] = values
                else:
                    sizes = tuple(item >> 1 & 2**63 - 1 for item in items[len(inner) :])
                    groups[group] = Closure(self.by_position[WORDS[start + _TAG]].name, values, sizes)
        return groups[address]


def view_tensor(address: int) -> NDArray[Any]:
    """The elements of a tensor, which are valid only as long as it is."""
    start = address // SLOT_BYTES
    shape = WORDS[start + _ITEMS : start + _ITEMS + WORDS[start + _COUNT]].tolist()
    return np.ndarray(shape, _dtype(WORDS[start + _TAG]), BYTES_FROM_ONE, WORDS[start + _DATA] - 1)


class _Owner:
    """The base of an array whose memory is a block that the VM allocated."""

    def __init__(self, view: NDArray[Any]) -> None:
        data = address_of(view), False
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (view.nbytes,), "data": data}


def _copy_tensor(address: int, adopted: list[NDArray[Any]] | None) -> NDArray[Any]:
    view = view_tensor(address)
    if view.nbytes >= _ADOPTED_BYTES and adopted is not None:
        start = address // SLOT_BYTES
        # The block of a constant is too small to hold its elements, and the host's values have none.
        if WORDS[start + _REFERENCES] < IMMORTAL // 2 and WORDS[start + _BLOCK_BYTES] > view.nbytes:
            owner = _Owner(view)
            adopted.append(np.asarray(owner).view(view.dtype).reshape(view.shape))
            WORDS[start + _BLOCK_BYTES] = 0
            weakref.finalize(owner, free, address - Block.VALUE * SLOT_BYTES).atexit = False
            return adopted[-1]
    return view.copy()


@cache
def _dtype(tag: int) -> np.dtype[Any]:
    return TENSOR_DTYPES[DTYPE_NAMES[tag]].numpy


def _wrong_rank(slot: Slot, tensor: NDArray[Any]) -> InputError:
    return InputError(
        f"input '{slot.name}' has shape {tensor.shape}, but needs rank {len(slot.shape)}, not {tensor.ndim}: "
        f"{shape_text(slot.shape)}"
    )
