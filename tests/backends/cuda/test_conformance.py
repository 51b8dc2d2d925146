"""ONNX's node tests and seeded graphs, on a GPU. TENSMITH_CONFORMANCE=all runs all of the former."""

import os
import zlib

import numpy as np
import pytest

import tensmith
from tensmith.base.errors import UnsupportedError
from tests.compiler.harness import assert_close
from tests.frontend.onnx.models import imported
from tests.frontend.onnx.test_conformance import ALL_CASES, passes
from tests.random_graphs import RandomGraph

ONE_IN = 1 if os.environ.get("TENSMITH_CONFORMANCE") == "all" else 12
SAMPLE = [name for name in sorted(ALL_CASES) if zlib.crc32(name.encode()) % ONE_IN == 0]
SEEDS = range(int(os.environ.get("TENSMITH_TEST_SEEDS", "30")))
# Their stored values were summed in float16, which puts them 9e-4 from the answer, and the tolerance is 1e-3.
STORED_WITH_NOISE = ("test_attention_4d_fp16", "test_attention_4d_causal_fp16")


def on_the_gpu(model, feeds):
    with tensmith.compile(model, target="cuda") as program:
        names = {node.name for node in imported(model).inputs}
        return program.run({name: x for name, x in feeds.items() if name in names})


@pytest.mark.parametrize("name", [name for name in SAMPLE if name not in STORED_WITH_NOISE])
def test_every_case_that_the_cpu_takes_passes(name):
    if not passes(name, on_the_gpu):
        with pytest.raises(UnsupportedError):
            imported(ALL_CASES[name].model)


@pytest.mark.parametrize("name", STORED_WITH_NOISE)
def test_float16_attention_is_nearer_to_float64_than_its_stored_values(name):
    case = ALL_CASES[name]
    [(inputs, [stored])] = case.data_sets
    q, k, v = (x.astype(np.float64) for x in inputs)
    weights = np.exp(q @ k.mT / np.sqrt(q.shape[-1]))
    weights = np.tril(weights) if "causal" in name else weights
    exact = weights / weights.sum(-1, keepdims=True) @ v
    [actual] = on_the_gpu(case.model, dict(zip("QKV", inputs)))
    assert abs(actual / exact - 1).max() < abs(stored / exact - 1).max() < case.rtol


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_matches_onnx_runtime(seed):
    graph = RandomGraph(seed)
    with tensmith.compile(graph.model, target="cuda") as model:
        for feeds, expected in graph.cases():
            for actual, wanted in zip(model.run(feeds), expected, strict=True):
                assert_close(actual, wanted, 2e-4)
