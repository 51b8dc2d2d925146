"""Compiles a graph for a GPU with chosen tuning options, and runs it on the emulator."""

import re
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

import tensmith
from tensmith.backends import backend_for, named_targets
from tensmith.compiler.observer import Observer
from tensmith.compiler.pipeline import compile_graph
from tensmith.ir.graph.graph import trace
from tests import gpu_emulator
from tests.compiler.harness import assert_close

ORDERS = ("shuffled", "reverse")


def gpu_target(*, fast=False, gpu="sm_90"):
    return replace(named_targets()[f"cuda:{gpu}"], precision="fast" if fast else "exact")


def rounded(array):
    """Numbers that bfloat16 holds, so that an answer does not depend on which operands a kernel rounds."""
    return array.astype(bfloat16).astype(np.float32)


class _Everywhere(defaultdict):
    """Tuning records that give every kernel the same options."""

    def get(self, key, default=None):
        return self[key]


class Compiled(Observer):
    def __init__(self, inputs, output, *, fast=False, gpu="sm_90", **options):
        self.options, self._inputs = {}, [node.name for node in inputs]
        chosen = {name: str(option) for name, option in options.items()}
        backend, graph = backend_for(gpu_target(fast=fast, gpu=gpu)), trace(inputs, {"y": output})
        with tempfile.TemporaryFile() as file:
            compile_graph(graph, backend, file, self, _Everywhere(lambda: chosen, any=chosen))
            file.seek(0)
            self.artifact = file.read()
        assert all(option in self.options[name] for name, option in chosen.items()), self.options

    def offered(self, kernel, key, options):
        self.options |= options

    @property
    def ptx(self):
        """Each kernel's text."""
        return [text.decode() for text in re.findall(rb"\.version [^\0]+", self.artifact)]

    def run(self, *cases, order="shuffled"):
        """The result for each list of arrays. Two warps must not race for shared memory."""
        with tempfile.TemporaryDirectory() as folder, gpu_emulator.settings(order=order, races=1):
            (path := Path(folder) / "model.tsm").write_bytes(self.artifact)
            with tensmith.load(path) as model:
                return [model.run(dict(zip(self._inputs, arrays, strict=True)))[0] for arrays in cases]

    def check(self, oracle, *cases, tolerance=1e-5):
        """Each order of threads must give the same bits."""
        first, second = (self.run(*cases, order=order) for order in ORDERS)
        for arrays, actual, again in zip(cases, first, second, strict=True):
            wide = [x if x.dtype.kind in "iu" else x.astype(np.float64) for x in arrays]
            assert_close(actual.astype(np.result_type(*wide)), oracle(*wide), tolerance)
            assert actual.tobytes() == again.tobytes()
        return self

    def launches(self, *arrays):
        with gpu_emulator.counting() as launches:
            self.run(arrays)
        return launches
