"""Views, writes, layouts, errors and random numbers are those of eager mode."""

import pytest
import torch
import torch.nn.functional as F

from tests.dynamo import programs
from tests.dynamo.eager import assert_matches, compiled

# The first few, and those that have found faults.
QUICK_SEEDS = (0, 1, 48, 52, 58, 77, 133)
SWEEP = [
    pytest.param(seed, marks=pytest.mark.torch_models) for seed in range(2, 200) if seed not in QUICK_SEEDS
]


@pytest.mark.filterwarnings("ignore:Tensmith leaves")
@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *SWEEP])
def test_a_random_program_matches_in_values_aliasing_and_strides(seed):
    text = programs.source(seed)
    found = programs.observe(compiled(programs.load(text), dynamic=seed % 4 == 3, fallback=True), seed)
    assert found == programs.observe(programs.load(text), seed), text


@torch.inference_mode()
def test_sizes_numbers_mutations_and_strides():
    def step(x, total, shift, scale):
        total += x.sum()
        return (x.t() * scale + shift), x[1:], x.shape[0] * 2, (x + 1)[:, 2]

    samples = [
        (torch.randn(rows, 5), torch.ones(()), *numbers) for rows, *numbers in ((3, 4, 0.5), (6, -7, 1.5))
    ]
    assert_matches(step, *samples, dynamic=True)


def test_memory_is_read_by_strides_and_as_other_types():
    def read(x, part):
        inside = (x * 2)[4:8].as_strided((3, 3), (2, 1), 3) + 1
        return inside, part.as_strided((2, 2), (5, 1), 1) * 2, (x + 1).view(torch.uint8) + 1

    x = torch.arange(12.0)
    assert_matches(read, (x, x[4:8]))


def test_inputs_may_overlap_in_ways_that_were_not_traced():
    def scale(early, late):
        early.mul_(10)
        return late + 1

    run = compiled(scale)
    for start in (5, 3, 1):
        outcomes = []
        for side in (run, scale):
            line = torch.arange(10.0)
            outcomes.append((side(line[:5], line[start : start + 5]), line))
        torch.testing.assert_close(*outcomes)


def test_a_cache_is_updated_in_place():
    def append(cache, position, row):
        cache.index_copy_(0, position, row)
        return cache.sum(0)

    def replace(cache, position, row):
        updated = cache.index_copy(0, position, row)
        cache.copy_(updated)
        return updated

    inputs = torch.randn(64, 8), torch.tensor([3]), torch.ones(1, 8)
    assert_matches(append, inputs)
    assert not torch._C._is_alias_of(compiled(replace)(*inputs), inputs[0])
    (run := compiled(append))(*inputs)
    with torch.profiler.profile(profile_memory=True) as profile:
        run(*inputs)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < inputs[0].nbytes


def test_inputs_and_results_can_still_be_resized():
    x = torch.ones(3)
    result = compiled(lambda x: x + 1)(x)
    assert (result.resize_(100)[:3].tolist(), x.resize_(100)[:3].tolist()) == ([2] * 3, [1] * 3)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, index: F.embedding(index, table),
        lambda table, index: table.gather(0, index[:, None]),
        lambda table, index: F.one_hot(index, 3),
    ],
)
def test_a_bad_index_raises_the_error_of_eager_mode_and_writes_nothing(look_up):
    def count(table, index, calls):
        result = look_up(table, index)
        calls += 1
        return result

    run, table, calls = compiled(count), torch.randn(3, 2), torch.zeros(())
    torch.testing.assert_close(run(table, torch.tensor([2, 0]), calls), look_up(table, torch.tensor([2, 0])))
    with pytest.raises((IndexError, RuntimeError)) as expected:
        look_up(table, torch.tensor([2, 7]))
    with pytest.raises(expected.type):
        run(table, torch.tensor([2, 7]), calls)
    assert calls == 1


def test_random_numbers_follow_the_seed():
    def draw(x):
        noise = torch.rand_like(x * 2) + torch.randn(x.shape)
        chosen = torch.multinomial(x.softmax(-1), 2)
        return F.dropout((x + noise).t(), 0.3), chosen, torch.bernoulli(x.sigmoid()), (x + 1).uniform_()

    assert_matches(draw, (torch.randn(6, 20),))


def test_sizes_may_depend_on_data():
    def choose(x):
        return x[x > 0] * (x < 0).sum().item()

    run = torch.compile(choose, backend="tensmith", fullgraph=True, options={"fallback": False})
    for x in (torch.randn(9), -torch.ones(9)):
        torch.testing.assert_close(run(x), choose(x))


def test_complex_tensors_enter_and_leave_a_region():
    assert_matches(lambda z: z.t() * z.conj().t(), (torch.randn(2, 3, dtype=torch.complex64),))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_each_draw_is_made_once_even_if_it_is_repeated_or_unused(requires_grad):
    def draw(x):
        torch.rand([]), F.dropout(x), (x + 1).detach().uniform_()
        return sum(x * torch.randn_like(x) * torch.randint_like(x, 9) for _ in range(2))

    x, outcomes = torch.randn(5, requires_grad=requires_grad), []
    for side in (compiled(draw), draw):
        torch.manual_seed(1)
        y = side(x)
        outcomes.append((y, torch.autograd.grad(y.sum(), x) if requires_grad else (), torch.get_rng_state()))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.expand(2, 8).fill_(2),
        lambda x: x.expand(2, 8)[0].sub_(torch.inf).sub_(1),
        lambda x: torch._foreach_add_([x.unfold(0, 2, 3)], 1),
    ],
)
def test_writes_through_windows_and_broadcasts_reach_their_base(write):
    def step(x):
        write(y := x + 1)
        return y * 2

    with pytest.warns(UserWarning, match="writes through"):
        assert_matches(step, (torch.randn(8),), fallback=True)


def test_an_operator_is_no_write_just_because_its_name_ends_in_an_underscore():
    def combine(mask, row):
        wide = row.expand(3, 3)
        return wide & mask, wide.__or__(mask), mask.t().__xor__(row), mask.__eq__(row)

    assert_matches(combine, (torch.randn(3, 3) > 0, torch.tensor([True, False, True])))


def test_an_integer_argument_may_be_the_lowest_there_is():
    samples = [(torch.arange(3), number) for number in (5, -7, torch.iinfo(torch.int64).min)]
    assert_matches(lambda x, number: x + number, *samples, dynamic=True)
