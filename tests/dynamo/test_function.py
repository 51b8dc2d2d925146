import subprocess
import sys

import pytest
import torch
from torch import nn

import tensmith
from tensmith.dynamo import function
from tensmith.dynamo.checksums import Snapshot, checksum_model


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def packed(monkeypatch):
    """How many tensors each compilation has compiled in."""
    counts, original = [], function.traced_writer

    def counting(traced, *options):
        counts.append(len(traced.weights))
        return original(traced, *options)

    monkeypatch.setattr(function, "traced_writer", counting)
    return counts


@torch.no_grad()
def test_changed_parameters_are_seen_and_the_rest_stay_packed(packed):
    module, x = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 2)), torch.randn(3, 70)
    compiled, alias = torch.compile(module, backend="tensmith"), module[0].weight.detach().numpy()
    changes = [
        lambda: None,
        lambda: None,
        lambda: alias.__setitem__((3, 5), 9),  # which PyTorch's version counter misses
        lambda: module[0].weight.mul_(2),
        lambda: module[1].bias.data.add_(1),
        lambda: setattr(module[1], "weight", nn.Parameter(torch.randn(2, 70))),
    ]
    for change in changes:
        change()
        torch.testing.assert_close(compiled(x), module(x))
    assert packed == [4, 3, 2, 1]


@torch.no_grad()
def test_modules_that_share_a_graph_keep_their_own_weights(packed):
    modules, x = [nn.Sequential(nn.Linear(4, 4)) for _ in range(2)], torch.randn(4)
    compiled = torch.compile(
        lambda module: module(x), backend="tensmith", options={"check_weights": "version"}
    )
    for module in modules * 2:
        torch.testing.assert_close(compiled(module), module(x))
    modules[0][0].bias.add_(1)
    torch.testing.assert_close(compiled(modules[0]), modules[0](x))
    assert packed == [2, 2, 1]


@torch.inference_mode()
def test_sizes_numbers_mutations_and_strides_are_as_in_eager():
    def step(x, total, shift, scale):
        total += x.sum()
        return (x.t() * scale + shift), x[1:], x.shape[0] * 2

    compiled = torch.compile(step, backend="tensmith", dynamic=True)
    for rows, shift, scale in ((3, 4, 0.5), (6, -7, 1.5)):
        x, totals = torch.randn(rows, 5), [torch.ones(()), torch.ones(())]
        found, expected = (run(x, total, shift, scale) for run, total in zip((compiled, step), totals))
        torch.testing.assert_close((found, totals[0]), (expected, totals[1]), check_stride=True)


def test_a_snapshot_sees_every_part_of_an_unaligned_tensor():
    memory = bytearray(40_001)
    tensor = torch.frombuffer(memory, dtype=torch.float32, offset=1)
    with checksum_model(1) as summer:
        snapshot = Snapshot(tensor, summer)
        for place in (1, 4, 20_000, 40_000):
            assert snapshot.matches(tensor)
            memory[place] = 1
            assert not snapshot.matches(tensor)
            memory[place] = 0


def test_a_call_that_needs_gradients_says_so():
    module, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(4)
    compiled = torch.compile(module, backend="tensmith")
    with pytest.raises(tensmith.UnsupportedError, match=r"needs gradients.*no_grad"):
        compiled(x)
    module.requires_grad_(False)
    torch.testing.assert_close(compiled(x), module(x))


def test_pytorch_may_be_imported_after_the_compiler():
    """The other tests import it first."""
    source = """if True:
        import sys, tensmith.backends.llvm.optimiser, tensmith.compiler.pipeline
        assert "torch" not in sys.modules
        import torch
        assert torch.compile(lambda x: x + 1, backend="tensmith")(torch.ones(1)).item() == 2
    """
    subprocess.run([sys.executable, "-c", source], check=True, timeout=120)
