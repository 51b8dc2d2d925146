"""Which weights are compiled in, and that every change to one is seen."""

import gc
import warnings

import pytest
import torch
from torch import nn

import tensmith
from tensmith.dynamo import function, region
from tensmith.dynamo.checksums import Snapshot, checksum_model
from tests.dynamo.eager import compiled


@pytest.fixture
def packed(monkeypatch):
    """How many tensors each compilation has compiled in."""
    counts, original = [], region.traced_writer

    def counting(traced, *options):
        counts.append(len(traced.weights))
        return original(traced, *options)

    monkeypatch.setattr(region, "traced_writer", counting)
    return counts


@torch.no_grad()
def test_changed_parameters_are_seen_and_the_rest_stay_packed(packed):
    module, x = nn.Sequential(*(nn.Conv1d(4, 4, 1) for _ in range(3))), torch.randn(1, 4, 3)
    run, alias = compiled(module), module[0].weight.detach().numpy()
    changes = [
        lambda: None,
        lambda: None,
        lambda: alias.__setitem__((3, 2), 9),  # which PyTorch's version counter misses
        lambda: module[0].weight.mul_(2),
        lambda: module[1].bias.data.add_(1),
        lambda: setattr(module[1], "weight", nn.Parameter(torch.randn(4, 4, 1))),
        lambda: torch.utils.swap_tensors(module[2].weight, nn.Parameter(torch.randn(4, 4, 1))),
    ]
    for change in changes:
        change()
        torch.testing.assert_close(run(x), module(x))
    assert packed == [3, 2, 1, 0]


@torch.no_grad()
def test_tables_and_matrices_are_read_where_they_lie(packed):
    module, x = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32)), torch.tensor([7])
    run = compiled(module)
    for parameter in module.parameters():
        torch.testing.assert_close(run(x), module(x))
        parameter.data.add_(1)
    assert packed == [0]


@torch.no_grad()
def test_modules_that_share_a_graph_keep_their_own_weights(packed):
    modules, x = [nn.Sequential(nn.Linear(4, 4)) for _ in range(2)], torch.randn(2, 4)
    run = compiled(lambda module: module(x), check_weights="version")
    for module in modules * 2:
        torch.testing.assert_close(run(module), module(x))
    modules[0][0].weight.add_(1)
    torch.testing.assert_close(run(modules[0]), modules[0](x))
    assert packed == [1, 1, 0]


@pytest.mark.parametrize(("keeps", "expected"), [(False, [2, 1, 1, 1]), (True, [2] * 4 + [0])])
@torch.no_grad()
def test_a_new_weight_at_each_call_is_not_compiled_each_time(packed, monkeypatch, keeps, expected):
    monkeypatch.setattr(function, "_MOST_VARIANTS", 4)
    module, x, kept = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1)), torch.randn(1, 2, 3), []
    run = compiled(module)
    for _ in range(8):
        module[0].weight = nn.Parameter(torch.randn(2, 2, 1))
        kept += [module[0].weight] * keeps
        torch.testing.assert_close(run(x), module(x))
    assert packed == expected


@torch.no_grad()
def test_statistics_that_eager_mode_updates_are_seen_without_a_new_version():
    module, x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(5, 2)
    run = compiled(module, check_weights="version")
    for _ in range(2):
        module.train()(x)
        module.eval()
        torch.testing.assert_close(run(x), module(x))


def test_a_snapshot_sees_every_part_of_an_unaligned_tensor():
    memory = bytearray(300_101)
    tensors = [torch.ones(3), torch.frombuffer(memory, dtype=torch.float32, offset=1), torch.ones(0)]
    with checksum_model(1) as summer:
        snapshot = Snapshot(tensors, summer)
        for place in (1, 4, 200_000, 262_145, 300_000, 300_100):
            assert snapshot.changed(tensors) == set()
            memory[place] = 1
            assert snapshot.changed(tensors) == {1}
            memory[place] = 0
        assert snapshot.changed([x.clone() for x in tensors]) == set()


@torch.no_grad()
def test_regions_are_closed_when_dynamo_forgets_them():
    gc.collect()
    before = tensmith.live_resources().get("models", 0)
    compiled(nn.Sequential(nn.Conv1d(2, 2, 1)))(torch.ones(1, 2, 3))
    assert tensmith.live_resources()["models"] == before + 2
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.compiler.reset()
        gc.collect()
    assert (tensmith.live_resources().get("models", 0), caught) == (before, [])
