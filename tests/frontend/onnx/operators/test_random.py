import numpy as np

import tensmith
from tests.frontend.onnx.operators.oracle import model_of

COUNT = 40_000


def runs(body, inputs="float[N] x", x=None):
    with tensmith.compile(model_of(22, inputs, body)) as model:
        return [model.run({"x": np.full(COUNT, 0.3, np.float32) if x is None else x}) for _ in range(2)]


def test_a_seed_repeats_a_sequence_from_each_load_and_no_seed_does_not():
    body = "y1 = RandomUniformLike<seed=1.5>(x)  y2 = RandomUniformLike(x)  y3 = RandomUniformLike(x)"
    (first, second), (again, then) = runs(body), runs(body)
    assert np.array_equal(first[0], again[0]) and np.array_equal(second[0], then[0])
    independent = np.corrcoef([*first, *second, again[1]]) - np.eye(7)
    assert np.abs(independent).max() < 0.05


def test_the_distributions():
    uniform, normal, coins, halves = runs(
        f"""y1 = RandomUniform<seed=0.0, low=-1.0, high=3.0, shape=[{COUNT}]>()
        y2 = RandomNormalLike<seed=0.0, mean=2.0, scale=3.0, dtype=11>(x)  y3 = Bernoulli<seed=0.0>(x)
        y4 = RandomUniformLike<seed=0.0, dtype=10>(x)"""
    )[0]
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.05)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.5, 0.8413]), [-4, 2, 5], atol=0.15)
    assert set(coins) == {0, 1} and abs(coins.mean() - 0.3) < 0.01
    assert (normal.dtype, halves.dtype) == (np.float64, np.float16) and 0.99 < halves.max() < 1


def test_classes_are_drawn_by_their_logits():
    logits = np.float32([[0, -np.inf, np.log(3), -np.inf]])
    (drawn,) = runs(f"y = Multinomial<seed=0.0, sample_size={COUNT}>(x)", "float[1,4] x", logits)[0]
    assert set(drawn[0]) == {0, 2} and abs((drawn == 2).mean() - 0.75) < 0.01


def test_dropout_drops_only_in_training():
    model = model_of(22, "float[N] x, bool on", "y1, y2 = Dropout<seed=0>(x, r, on)", "float r = {0.25}")
    x = np.full(COUNT, 3, np.float32)
    with tensmith.compile(model) as program:
        (y, kept), (same, everything) = (program.run({"x": x, "on": np.array(on)}) for on in (True, False))
    assert np.array_equal(y, 4 * kept) and abs(kept.mean() - 0.75) < 0.01
    assert np.array_equal(same, x) and everything.all()
