"""A model's "main" as callers see it, around the compiled function that takes and gives only numbers."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensmith.runtime.driver import Driver
from tensmith.runtime.functions import ProcedureFunction, StraightFunction
from tensmith.runtime.manifest import Text, TextPort, values_name
from tensmith.runtime.signature import TensorInfo
from tensmith.runtime.text import ports
from tensmith.runtime.text.table import Constants, StringTable

_OBJECT = np.dtype(object)


class TextFunction:
    def __init__(self, inner: StraightFunction | ProcedureFunction, text: Text) -> None:
        self._inner, self._text, self._constants = inner, text, Constants(text.constants)
        self._sequences = {info.name for info in inner.signature.inputs if "sequence" in info.kind}
        self._optionals = {info.name for info in inner.signature.inputs if "optional" in info.kind}
        places = {info.name: place for place, info in enumerate(inner.signature.outputs)}
        outputs = [(places[name], port) for name, port in text.outputs.items()]
        self._strings = [place for place, port in outputs if port.strings]
        self._maps = [(place, ports.Zipper(port.labels)) for place, port in outputs if port.keys]
        # The inner function reads its `inputs` only to name them in errors.
        inner.signature.inputs = _described(inner.signature.inputs, text.inputs, "map")
        self.signature = copy.copy(inner.signature)
        self.signature.outputs = _described(inner.signature.outputs, text.outputs, "sequence of maps")

    def run(self, driver: Driver, feeds: Mapping[str, object], threads: int) -> list[Any]:
        table = StringTable(self._constants)
        if self._text.inputs and isinstance(feeds, Mapping):
            feeds = self._encoded(feeds, table)
        results: list[Any] = self._inner.run(driver, feeds, threads)
        for place in self._strings:
            results[place] = ports.decode(results[place], table)
        for place, zipper in self._maps:
            results[place] = zipper(results[place])
        return results

    def _encoded(self, feeds: Mapping[str, object], table: StringTable) -> dict[str, object]:
        encoded = dict(feeds)
        for name, port in self._text.inputs.items():
            if name not in feeds or (feeds[name] is None and name in self._optionals):
                continue
            if port.keys:
                encoded[name], encoded[values_name(name)] = ports.encode_map(name, port, feeds[name], table)
            elif name in self._sequences:
                encoded[name] = ports.encode_items(name, feeds[name], table)
            else:
                encoded[name] = ports.encode_strings(name, feeds[name], table)
        return encoded


def _described(
    infos: Sequence[TensorInfo], forms: Mapping[str, TextPort], maps: str
) -> tuple[TensorInfo, ...]:
    described = {info.name: info for info in infos}
    for name, port in forms.items():
        if (info := described.get(name)) is None:  # it has a default
            continue
        if port.keys:
            info = TensorInfo(name, described.pop(values_name(name), info).dtype, (), maps)
        described[name] = replace(info, dtype=_OBJECT) if port.strings else info
    return tuple(described.values())
