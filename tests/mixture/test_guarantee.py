"""What the learner's guarantee rests on: bounded units, the stated noise, and no other way out."""

import math

import numpy as np
import pytest
from scipy import stats

from mixmin.errors import InputError
from mixmin.mixture import learn_mixture
from mixmin.mixture.learner import CLIP_NORM, clipped_contributions, step_rule
from mixmin.mixture.scores import Scores
from mixmin.privacy.accounting import epsilon_spent
from mixmin.privacy.mechanism import GaussianMechanism
from tests.mixture.problems import MU, RULES, labels, planned, sparse_truth, watch

pytestmark = pytest.mark.filterwarnings("error")
every_rule = pytest.mark.parametrize(("likelihood", "rule"), RULES)
SHAPE = (2, 5)
UNITS = np.random.default_rng(0).integers(60, size=150)
CELLS = np.stack([labels(sparse_truth(5), len(UNITS), seed) for seed in range(2)], axis=1)


def replay(public, sums):
    """The rule as it stands before each step."""
    stepper = step_rule(**public)
    for step, noisy in enumerate(sums):
        yield stepper
        stepper.update(step, noisy / public["num_units"])


def total(cells, units, stepper):
    return clipped_contributions(Scores.read(cells, units, stepper.weights > 0), stepper).sum(axis=1)


def total_by_loop(cells, units, stepper):
    summed = np.zeros(SHAPE)
    for unit in set(units):
        likelihoods = np.exp(cells[units == unit])
        ratios = likelihoods / (likelihoods * stepper.weights).sum(axis=2, keepdims=True)
        gradient = (ratios - stepper.centre).mean(axis=0) * stepper.scale
        summed += gradient * min(1, CLIP_NORM / np.linalg.norm(gradient))
    return summed


def hostile_units():
    rng = np.random.default_rng(1)
    for source in range(SHAPE[1]):
        yield np.broadcast_to(np.where(np.arange(SHAPE[1]) == source, 0, -np.inf), (50, *SHAPE))
    yield np.broadcast_to([-1e308, -1e308, 0, -1e308, 1e308], (10_000, *SHAPE))
    for value in (np.nan, np.inf, -np.inf):
        yield np.full((3, *SHAPE), value)
    for size in (1, 1, 2, 50):
        yield rng.choice([np.nan, np.inf, -np.inf, 1e308, -1e308, 5e-324, 0, -3, -700, -750], (size, *SHAPE))


@every_rule
def test_each_step_is_a_loop_over_units_plus_noise_of_the_stated_scale(likelihood, rule):
    public = planned(SHAPE, likelihood, rule)
    mechanism = public["mechanism"]
    noises = []
    for seed in range(math.ceil(300 / mechanism.steps)):
        sums = watch(CELLS, UNITS, public, seed)[1]
        for stepper, noisy in zip(replay(public, sums), sums, strict=True):
            exact = total(CELLS, UNITS, stepper)
            if seed == 0:
                np.testing.assert_allclose(exact, total_by_loop(CELLS, UNITS, stepper), atol=1e-9)
            noises.append((noisy - exact).ravel() / (math.sqrt(mechanism.steps) / MU * CLIP_NORM))
    noises = np.array(noises)
    assert noises.std() == pytest.approx(1, abs=0.04)
    assert stats.kstest(noises.ravel(), "norm").pvalue > 1e-3
    assert abs(np.mean(noises[1:] * noises[:-1])) < 0.06, "steps share their noise"
    assert abs(np.mean(noises[:, :5] * noises[:, 5:])) < 0.09, "outputs share their noise"


@every_rule
@pytest.mark.parametrize("mu", [MU, 1e4])
def test_a_hostile_unit_moves_the_sum_by_at_most_the_clip_norm(likelihood, rule, mu):
    public = planned(SHAPE, likelihood, rule, mu) | {"prior": [[1, 1, 1, 0, 1e-30], [1, 1, 1, 1, 1]]}
    sums = watch(CELLS, UNITS, public)[1]
    moves = []
    for step, stepper in enumerate(replay(public, sums)):
        if step not in (0, len(sums) // 2, len(sums) - 1):
            continue
        without = total(CELLS, UNITS, stepper)
        for records in hostile_units():
            # Its records lie among the others', and its number among theirs.
            places = np.arange(len(records)) % len(UNITS)
            cells, units = np.insert(CELLS, places, records, axis=0), np.insert(2 * UNITS, places, 31)
            moves.append(np.linalg.norm(total(cells, units, stepper) - without))
    assert 0.9 * CLIP_NORM < np.max(moves) <= CLIP_NORM * (1 + 1e-9)


@every_rule
def test_the_weights_follow_from_the_noisy_sums_alone(likelihood, rule):
    public = planned(SHAPE, likelihood, rule)
    weights, sums = watch(CELLS, UNITS, public)
    *_, stepper = replay(public, sums)
    np.testing.assert_array_equal(weights, stepper.result())


@pytest.mark.parametrize("likelihood", ["label", "sequence"])
def test_nothing_depends_on_the_exact_count(likelihood):
    settings = {"epsilon": 2, "delta": 1e-5, "num_units": 100, "likelihood": likelihood, "insecure_seed": 0}
    silent = np.concatenate([np.zeros((400, *SHAPE)), np.full((100, *SHAPE), np.nan)])
    few, many = (learn_mixture(cells, **settings) for cells in (CELLS, np.concatenate([CELLS, silent])))
    np.testing.assert_allclose(few.weights, many.weights, atol=1e-9)
    assert np.ptp(few.weights) > 0.1
    assert few.mechanisms == many.mechanisms == learn_mixture(CELLS[:0], **settings).mechanisms


def test_a_count_that_is_not_given_is_noisy_and_paid_for():
    runs = [learn_mixture(CELLS, epsilon=1, delta=1e-5, insecure_seed=seed) for seed in range(8)]
    assert len({run.mechanisms[-1].steps for run in runs}) > 1
    for run in runs:
        assert len(run.mechanisms) == 2
        assert 0.99 < epsilon_spent(run.mechanisms, 1e-5) <= 1


@pytest.mark.parametrize("likelihood", ["label", "sequence"])
@pytest.mark.parametrize("epsilon", [0.1, 1, 8])
def test_the_whole_budget_is_spent_and_no_more(likelihood, epsilon):
    run = learn_mixture(CELLS, epsilon=epsilon, delta=1e-6, num_units=150, likelihood=likelihood)
    mu = math.hypot(*(math.sqrt(one.steps) / one.noise_multiplier for one in run.mechanisms))
    # The hockey-stick divergence of two normals that are μ apart, by quadrature.
    grid = np.linspace(-12, 12, 48_001)
    gaps = np.maximum(stats.norm.pdf(grid, mu) - math.exp(epsilon) * stats.norm.pdf(grid), 0)
    assert 0.95e-6 < gaps.sum() * (grid[1] - grid[0]) <= 1e-6


def test_noise_is_fresh_unless_it_is_seeded():
    def learn(seed):
        return learn_mixture(CELLS, epsilon=8, delta=1e-5, insecure_seed=seed).weights

    np.testing.assert_array_equal(learn(3), learn(3))
    assert not np.array_equal(learn(None), learn(None))


@pytest.mark.parametrize("missing", [None, float("nan"), np.float32("nan")])
def test_records_without_an_id_are_one_unit(missing):
    settings = {"epsilon": 8, "delta": 1e-5, "num_units": 60, "insecure_seed": 0}
    nameless = [missing if unit < 20 else unit for unit in UNITS]
    expected = learn_mixture(CELLS, units=np.maximum(UNITS, 19), **settings).weights
    np.testing.assert_allclose(learn_mixture(CELLS, units=nameless, **settings).weights, expected)


def test_a_subsampled_mechanism_is_refused():
    public = planned(SHAPE, "label", "adaptive") | {"mechanism": GaussianMechanism(1.0, 0.1, 10)}
    with pytest.raises(InputError, match="full batch"):
        watch(CELLS, UNITS, public)
