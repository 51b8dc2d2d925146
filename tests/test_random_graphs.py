import os

import pytest

import tensmith
from tensmith.frontend.onnx import import_model, read_model
from tests.compiler.harness import TARGETS, assert_close, lowered, run_program
from tests.random_graphs import RandomGraph

SEEDS = range(int(os.environ.get("TENSMITH_TEST_SEEDS", "60")))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_random_graph_matches_onnx_runtime(seed):
    graph = RandomGraph(seed)
    with tensmith.compile(graph.model) as model:
        for feeds, expected in graph.cases():
            for actual, wanted in zip(model.run(feeds), expected, strict=True):
                assert_close(actual, wanted, 2e-4)


@pytest.mark.parametrize("seed", SEEDS[1::2])
def test_a_random_graph_stays_inside_its_buffers(seed):
    graph, target = RandomGraph(seed), TARGETS[seed // 2 % len(TARGETS)]
    program = lowered(import_model(read_model(graph.model)), target)
    feeds, expected = zip(*graph.cases())
    for actual, wanted in zip(
        run_program(program, [list(each.values()) for each in feeds], target), expected
    ):
        for pair in zip(actual, wanted, strict=True):
            assert_close(*pair, 2e-4)
