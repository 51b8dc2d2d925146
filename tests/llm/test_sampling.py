import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tensmith import ModelError
from tensmith.llm.sampling import Sampler, _draw


def probabilities(sampler, logits):
    ids, weights = sampler.candidates(logits, logits.max())
    result = np.zeros(len(logits))
    result[slice(None) if ids is None else ids] = weights / weights.sum()
    return result


@pytest.mark.parametrize("spread", [0.01, 1, 8])
def test_the_distribution_is_that_of_transformers(spread):
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers.generation.logits_process")
    logits = spread * np.random.default_rng(0).standard_normal(3001, np.float32)
    for temperature, top_k, top_p in itertools.product([0.3, 1.0, 2.5], [0, 1, 40, 5000], [0, 0.37, 0.93, 1]):
        steps = [
            hf.TemperatureLogitsWarper(temperature),
            hf.TopKLogitsWarper(top_k or 3001),
            hf.TopPLogitsWarper(top_p),
        ]
        expected = hf.LogitsProcessorList(steps)(None, torch.tensor(logits[None]).double()).softmax(1)[0]
        assert_allclose(
            probabilities(Sampler(temperature, top_k, top_p), logits), expected, rtol=1e-4, atol=1e-30
        )


def test_the_repetition_penalty_is_that_of_transformers():
    torch, hf = pytest.importorskip("torch"), pytest.importorskip("transformers.generation.logits_process")
    rng = np.random.default_rng(1)
    for offset, penalty in itertools.product([-5, 0, 5] * 10, [0.5, 1.3]):
        logits, history = offset + rng.standard_normal(12, np.float32), rng.integers(12, size=9).tolist()
        scores = hf.RepetitionPenaltyLogitsProcessor(penalty)(
            torch.tensor([history]), torch.tensor(logits[None])
        )
        logits.flags.writeable = False
        assert Sampler(repetition_penalty=penalty).choose(logits, history) == scores.argmax()


def test_ties_all_pass_top_k_but_only_enough_pass_top_p():
    logits = np.float32([1, 3, 1, 0, 1])
    assert np.flatnonzero(probabilities(Sampler(1, top_k=2), logits)).tolist() == [0, 1, 2, 4]
    assert np.count_nonzero(probabilities(Sampler(1, top_p=0.25), np.zeros(10, np.float32))) == 3


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_follow_the_distribution(vary):
    logits, ids, shares = (
        np.full(700, -np.inf, np.float32),
        [0, 255, 256, 300, 699],
        [0.1, 0.2, 0.3, 0.15, 0.25],
    )
    logits[ids] = np.log(shares)
    draws = [
        Sampler(1, seed=n).choose(logits, []) if vary == "seed" else Sampler(1).choose(logits, range(n))
        for n in range(3000)
    ]
    assert set(draws) == set(ids)
    assert_allclose(np.bincount(draws)[ids] / 3000, shares, atol=0.03)


@pytest.mark.parametrize("uniform, expected", [(0, 300), (1 - 2**-53, 600)])
def test_the_extreme_draws_never_land_on_an_impossible_token(uniform, expected):
    weights = np.zeros(1000, np.float32)
    weights[[300, 600]] = 1, 0.1
    assert _draw(weights, uniform) == expected


def test_a_copy_of_a_sampler_draws_the_same():
    logits, sampler = np.zeros(1000, np.float32), Sampler(1, seed=2**70)
    assert sampler.choose(logits, [4]) == pickle.loads(pickle.dumps(sampler)).choose(logits, [4])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "sampler", [Sampler(1e-320), Sampler(1e300, top_k=1), Sampler(1e-3, top_p=1 - 1e-16)]
)
def test_extreme_settings_still_choose(sampler):
    assert sampler.choose(np.float32([-1e10, 2, 1e10, 3]), []) == 2


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1)])
def test_a_nan_is_an_error_and_not_a_token(sampler):
    with pytest.raises(ModelError, match="token 1 is nan"):
        sampler.choose(np.float32([0, np.nan, 5]), [])
