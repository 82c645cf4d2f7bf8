import math

import numpy as np
import pytest

from mixmin.privacy.accounting import budget_mu, epsilon_spent
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.selection import choose_best, plan_selection

EXACT, NOISY = plan_selection(math.inf), plan_selection(budget_mu(1, 1e-5))


def choose(losses, units=None, mechanism=NOISY, seed=0):
    steps = []
    chosen = choose_best(
        losses,
        np.arange(len(losses)) if units is None else units,
        mechanism=mechanism,
        key=SecretKey.insecure(seed),
        observer=lambda step, noisy: steps.append(noisy),
    )
    return chosen, steps


def clip_norm_of(selection):
    return selection.noise * math.sqrt(NOISY.steps - 1) / NOISY.noise_multiplier


def test_it_spends_the_budget_that_it_was_planned_for():
    assert 0.99 < epsilon_spent([NOISY], 1e-5) <= 1
    assert len(choose(np.ones((5, 3)))[1]) == NOISY.steps


def test_without_noise_it_is_the_mean_loss_by_unit():
    rng = np.random.default_rng(0)
    losses, units = rng.exponential(size=(90, 4)), rng.integers(0, 25, 90) * 7
    by_loop = sum(losses[units == unit].mean(axis=0) for unit in set(units))
    chosen, _ = choose(losses, units, EXACT)
    np.testing.assert_allclose(chosen.totals, by_loop - by_loop.mean())
    assert chosen.best == by_loop.argmin()


@pytest.mark.parametrize("value", [0.0, 0.3, 19.0, 1e300, -1e300, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("num_records", [1, 200])
def test_a_unit_moves_each_step_by_at_most_its_clip_norm(value, num_records):
    others = 0.5 + np.random.default_rng(1).normal(0, 0.02, (400, 6))
    own = np.tile([value, 0, value, 5, 0, 0], (num_records, 1))
    without, before = choose(others)
    added, after = choose(np.vstack([own, others]), np.r_[[-1] * num_records, :400])
    assert added.noise == without.noise
    moves = np.array([np.linalg.norm(one - other) for one, other in zip(before, after, strict=True)])
    np.testing.assert_allclose(moves, [1, *[clip_norm_of(added)] * (NOISY.steps - 1)])


def test_the_noise_is_as_large_as_stated_and_new_at_each_step():
    chosen, steps = choose(np.ones((300, 4000)))
    assert chosen.totals.std() == pytest.approx(chosen.noise, rel=0.05)
    assert np.std(steps[1]) == pytest.approx(NOISY.noise_multiplier * clip_norm_of(chosen), rel=0.05)
    counts = [choose(np.empty((0, 2)), seed=seed)[1][0] for seed in range(100)]
    assert np.std(counts) == pytest.approx(NOISY.noise_multiplier, rel=0.07)


@pytest.mark.parametrize("scale", [1e-3, 0.03, 1.0])
def test_it_finds_the_best_on_any_scale_however_hard_the_units_are(scale):
    rng = np.random.default_rng(2)
    losses = rng.uniform(4, 12, (600, 1)) + scale * (rng.normal(size=(600, 8)) - 0.4 * (np.arange(8) == 5))
    assert sum(choose(losses, seed=seed)[0].best == 5 for seed in range(20)) >= 18


def test_a_candidate_that_diverged_loses():
    assert choose(np.tile([math.nan, 3.0], (200, 1)))[0].best == 1


@pytest.mark.parametrize("mechanism", [GaussianMechanism(1, 0.5, 5), GaussianMechanism(1, 1, 1)])
def test_a_mechanism_that_it_would_not_follow_is_refused(mechanism):
    with pytest.raises(ValueError, match="full batch"):
        choose(np.ones((3, 2)), mechanism=mechanism)


def test_losses_must_be_a_table_with_a_unit_for_each_row():
    with pytest.raises(ValueError, match="one unit for each record"):
        choose(np.ones((3, 2)), [0, 1])
