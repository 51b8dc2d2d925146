import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from tests.dynamo.eager import compiled


def transformer(dropout):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout, "gelu", batch_first=True)
    module = nn.Sequential(nn.Embedding(20, 16), layer, nn.Flatten(), nn.Linear(80, 4))
    return module, torch.randint(20, (8, 5))


def cnn():
    layers = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Conv2d(8, 8, 3, 2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(32, 4)
    return nn.Sequential(*layers, *head), torch.randn(8, 3, 10, 10)


def loss_of(module, x, labels):
    return F.cross_entropy(module(x), labels)


def train(module, x, forward):
    torch.manual_seed(1)
    optimiser, labels, losses = torch.optim.SGD(module.parameters(), 0.1), torch.randint(4, (len(x),)), []
    for _ in range(10):
        optimiser.zero_grad()
        losses.append(loss := forward(module, x, labels))
        loss.backward()
        optimiser.step()
    return torch.stack(losses), module.state_dict()


@pytest.mark.parametrize(
    "build",
    [lambda: transformer(0.0), pytest.param(lambda: transformer(0.1), marks=pytest.mark.torch_models), cnn],
    ids=["transformer", "transformer with dropout", "cnn"],
)
def test_losses_and_weights_are_those_of_eager_mode(build):
    module, x = build()
    expected = train(copy.deepcopy(module), x, loss_of)
    torch.testing.assert_close(train(module, x, compiled(loss_of)), expected, rtol=1e-4, atol=1e-5)
    assert expected[0][-1] < 0.8 * expected[0][0]


def test_a_checkpoint_draws_the_same_numbers_again():
    def step(x):
        return checkpoint(lambda x: F.dropout(x.sin()).cos(), x, use_reentrant=False) * torch.rand_like(x)

    x, gradients = torch.randn(20, requires_grad=True), []
    for side in (compiled(step), step):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(side(x).sum(), x))
    torch.testing.assert_close(*gradients)


def test_gradients_flow_through_views_and_symbolic_sizes():
    def step(x):
        hidden = (x * x).t()
        return hidden[1:], hidden.sin().mean(1)

    run = compiled(step, dynamic=True)
    for x in (torch.randn(rows, 4, requires_grad=True) for rows in (3, 7)):
        found, expected = (torch.autograd.grad(sum(y.square().sum() for y in f(x)), x) for f in (run, step))
        torch.testing.assert_close(found, expected)


def test_a_graph_may_be_retained_after_one_was_not():
    def step(x):
        return (x @ x).sin().matmul(x).tanh().sum()

    x, gradients = torch.randn(4, 4, requires_grad=True), []
    for side in (compiled(step), step):
        torch.autograd.grad(side(x), x)
        loss = side(x)
        gradients.append([torch.autograd.grad(loss, x, retain_graph=keeps) for keeps in (True, False)])
    torch.testing.assert_close(*gradients)


def test_what_opts_out_of_autocast_has_exact_gradients():
    def step(x):
        with torch.autocast("cpu", enabled=False):
            return (x @ x).sin().sum()

    x = torch.randn(4, 4, requires_grad=True)
    with torch.autocast("cpu"):
        losses = compiled(step)(x), step(x)
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in losses))


def test_dual_tensors_keep_their_tangents():
    run, x = compiled(torch.sin), torch.randn(3)
    run(x)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(3))
        torch.testing.assert_close(*(forward_ad.unpack_dual(side(dual)) for side in (run, torch.sin)))


@torch.library.custom_op("tensmith_tests::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(scale * 2)
        return x + 1

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def enqueue(x, queue):
    loss = (x * queue.clone()).sum() + ScaledGradient.apply(x[1:], queue[1:]).sum()
    queue[2:].copy_(x.detach()[:2])
    return loss


def enqueue_later(x, queue):
    loss = (x * queue.clone()).sum()
    torch._dynamo.graph_break()
    queue.copy_(x.detach())
    return loss


def checkpointed_noise(x, _):
    def inner(x):
        torch.rand(2)
        return (x * torch.randn_like(x)).sin() * torch.rand(1)

    return checkpoint(inner, x, use_reentrant=False).sum()


def assert_same_gradient(step, **options):
    x, queue, outcomes = torch.randn(4, requires_grad=True), torch.randn(4), []
    for side in (compiled(step, **options), step):
        torch.manual_seed(1)
        outcomes.append((torch.autograd.grad(side(x, own := queue.clone()), x), own, torch.get_rng_state()))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("step", [enqueue, enqueue_later, checkpointed_noise])
def test_the_backward_graph_sees_what_the_forward_one_saw(step):
    assert_same_gradient(step)


@pytest.mark.filterwarnings("ignore:Tensmith leaves")
def test_two_calls_of_a_custom_operator_stay_two():
    assert_same_gradient(lambda x, like: (x * noise(like) - x * noise(like)).sum(), fallback=True)


def test_a_checkpoint_that_is_left_to_pytorch_draws_the_same_numbers_again():
    def step(x, queue):
        queue.unfold(0, 1, 2).add_(1)
        return checkpointed_noise(x, queue)

    with pytest.warns(UserWarning, match="whole graph"):
        assert_same_gradient(step, fallback=True)


def test_a_group_norm_of_symbolic_sizes_has_a_compiled_gradient():
    module, x = nn.Sequential(nn.GroupNorm(2, 4)), torch.randn(3, 4, 5, requires_grad=True)
    sides = compiled(module, dynamic=True), module
    torch.testing.assert_close(*(torch.autograd.grad(side(x).sin().sum(), x) for side in sides))
