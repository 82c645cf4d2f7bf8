import math

import numpy as np
import pytest
from sklearn.metrics import brier_score_loss

from mixmin.privacy.accounting import budget_mu, epsilon_spent
from mixmin.privacy.keys import SecretKey
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.selection import choose_best, plan_selection
from mixmin.tasks.objectives.classes import brier_scores

EXACT, NOISY = plan_selection(math.inf), plan_selection(budget_mu(1, 1e-5))


def choose(losses, units=None, mechanism=NOISY, seed=0, what_if=None):
    steps = []
    chosen = choose_best(
        losses,
        np.arange(len(losses)) if units is None else units,
        mechanism=mechanism,
        key=SecretKey.insecure(seed),
        what_if=what_if,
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
@pytest.mark.usefixtures("same_noise_whatever_the_sum")
def test_a_unit_moves_each_step_by_at_most_its_clip_norm(value, num_records):
    others = 0.5 + np.random.default_rng(1).normal(0, 0.02, (400, 6))
    own = np.tile([value, 0, value, 5, 0, 0], (num_records, 1))
    without, before = choose(others, what_if=2 * others)
    both = np.vstack([own, others])
    added, after = choose(both, np.r_[[-1] * num_records, :400], what_if=2 * both)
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


def test_a_rare_label_does_not_hand_the_choice_to_a_model_that_never_predicts_it():
    present = np.arange(400) < 12
    labels, candidates = present[:, None].astype(np.int8), (np.where(present, 0.3, 0.02), np.zeros(400))
    scores = [brier_scores(chances[:, None], labels, exclusive=False).T for chances in candidates]
    losses, what_if = np.stack(scores, axis=2)
    assert losses.mean(axis=0) == pytest.approx([brier_score_loss(present, one) for one in candidates])
    assert losses.mean(axis=0).argmin() == 0
    assert sum(choose(losses, seed=seed)[0].best == 0 for seed in range(30)) <= 3
    assert sum(choose(losses, seed=seed, what_if=what_if)[0].best == 0 for seed in range(30)) >= 15


def test_the_brier_score_of_classes_is_scikit_learns_and_an_unknown_label_has_none():
    rng = np.random.default_rng(0)
    chances, classes = rng.dirichlet(np.ones(3), 20), np.arange(20) % 3
    scores = brier_scores(chances, np.eye(3, dtype=np.int8)[classes], exclusive=True)
    assert scores[:, 0].mean() == pytest.approx(brier_score_loss(classes, chances, scale_by_half=True))
    for exclusive in (False, True):
        assert not brier_scores(chances, np.full((20, 3), -1, np.int8), exclusive=exclusive).any()


def test_a_candidate_that_diverged_loses():
    assert choose(np.tile([math.nan, 3.0], (200, 1)))[0].best == 1


@pytest.mark.parametrize("mechanism", [GaussianMechanism(1, 0.5, 5), GaussianMechanism(1, 1, 1)])
def test_a_mechanism_that_it_would_not_follow_is_refused(mechanism):
    with pytest.raises(ValueError, match="full batch"):
        choose(np.ones((3, 2)), mechanism=mechanism)


def test_losses_must_be_a_table_with_a_unit_for_each_row():
    with pytest.raises(ValueError, match="one unit for each record"):
        choose(np.ones((3, 2)), [0, 1])
