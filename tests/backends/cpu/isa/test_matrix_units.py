"""Which products go to a matrix unit. `test_emulated.py` runs them."""

import io
from dataclasses import replace

import pytest

from tensmith.api.targets import resolve_target
from tensmith.backends import backend_for
from tensmith.base.target import AMX
from tensmith.compiler.observer import Observer
from tensmith.compiler.pipeline import compile_graph
from tensmith.ir.graph.graph import trace
from tensmith.ir.graph.node import constant
from tensmith.ops.products import matmul
from tests.compiler.harness import normal, tensor

INTEL, ARM = "x86-64:sapphirerapids", "aarch64:neoverse-v2"


class Compiled(Observer):
    def __init__(self, target, precision, rows="m", tuning=None):
        self.assembly, self.choices, x = "", {}, tensor("x", rows, 128)
        graph, file = trace([x], {"y": matmul(x, constant(normal(128, 64)))}), io.BytesIO()
        backend = backend_for(replace(resolve_target(target), precision=precision))
        compile_graph(graph, backend, file, self, tuning)
        self.needs_amx = all(feature.encode() in file.getvalue() for feature in AMX)

    def wants(self, kind):
        return kind == "assembly"

    def show(self, kind, title, text):
        self.assembly += text

    def offered(self, kernel, key, options):
        self.choices[key] = options


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [
        (INTEL, "fast", "tdpbf16ps"),
        (INTEL, "int8", "tdpbuud"),
        (ARM, "bf16", "bfmmla"),
        (ARM, "int8", "smmla"),
    ],
)
def test_low_precision_products_use_it(target, precision, instruction):
    compiled = Compiled(target, precision)
    assert instruction in compiled.assembly and compiled.needs_amx == (target == INTEL)


@pytest.mark.parametrize(("precision", "rows"), [("exact", "m"), ("fast", 1)])
def test_code_that_does_not_use_amx_runs_where_it_is_withheld(precision, rows):
    compiled = Compiled(INTEL, precision, rows)
    assert "tmm" not in compiled.assembly and not compiled.needs_amx


@pytest.mark.parametrize("record", [{"unit": "vector"}, {"tile": "6x64"}])
def test_tuning_can_choose_vectors_and_earlier_records_have(record):
    keys = [key for key, options in Compiled(INTEL, "bf16").choices.items() if "unit" in options]
    compiled = Compiled(INTEL, "bf16", tuning=dict.fromkeys(keys, record))
    assert "vdpbf16ps" in compiled.assembly and not compiled.needs_amx
