import math

import numpy as np
import pytest
from dp_accounting.pld import common
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.stats import norm

from mixmin.privacy.accounting import budget_mu, full_batch
from mixmin.privacy.mechanism import GaussianMechanism
from mixmin.privacy.plan import Query
from mixmin.privacy.split import Split
from mixmin.privacy.trade_off import trade_off

RATES = np.array([0, 1e-4, 0.01, 0.1, 0.3, 0.5, 0.9, 1])
SPLIT = Split(0.2, 0, 0.2)


def query(mechanism, partition="train"):
    return Query("any", partition, SPLIT[partition], mechanism)


def second_opinion(groups, starts=(), pessimistic=True, spacing=1e-3):
    """Accuracy, and the true positive rates at RATES, from dp-accounting's profile."""
    epsilons, deltas = np.arange(0, 12, 0.002), 0
    for group in groups:
        total = pld.identity(spacing, pessimistic)
        for one in group:
            step = pld.from_gaussian_mechanism(
                one.noise_multiplier,
                sampling_prob=one.sample_rate,
                value_discretization_interval=spacing,
                pessimistic_estimate=pessimistic,
                use_connect_dots=pessimistic,
            )
            total = total.compose(step.self_compose(one.steps))
        for start in starts:
            total = total.compose(
                pld.from_privacy_parameters(common.DifferentialPrivacyParameters(*start), spacing)
            )
        deltas = np.maximum(deltas, total.get_delta_for_epsilon(epsilons))
    odds, rates = np.exp(epsilons), RATES[:, None]
    found = np.minimum(deltas + odds * rates, 1 - (1 - deltas - rates) / odds).min(axis=1)
    return (1 + deltas[0]) / 2, np.minimum(1, found)


@pytest.mark.parametrize(("epsilon", "accuracy"), [(1, 0.553), (8, 0.797)])
def test_full_batches_have_the_gaussian_curve(epsilon, accuracy):
    mu = budget_mu(epsilon, 1e-5)
    curve = trade_off([query(full_batch(mu * 0.6, 1)), query(full_batch(mu * 0.8, 30))])
    assert round(curve.accuracy, 3) == accuracy
    assert 0 <= curve.accuracy - norm.cdf(mu / 2) < 1e-5
    excess = curve.tpr(RATES) - norm.cdf(norm.ppf(RATES) + mu)
    assert np.all((excess >= 0) & (excess < 1e-5))


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "starts"),
    [(6.7, 0.25, 50, []), (0.8, 0.01, 1000, []), (0.4, 0.1, 3, []), (2, 0.5, 7, [(1, 1e-5), (0.3, 0.01)])],
)
def test_the_curve_agrees_with_dp_accounting(noise, rate, steps, starts):
    count, learner, finetune = full_batch(0.05, 1), full_batch(0.25, 1), GaussianMechanism(noise, rate, steps)
    curve = trade_off([query(count), query(learner, "weights"), query(finetune, "finetune")], starts)
    accuracy, found = second_opinion([(count, learner), (count, finetune)], starts)
    assert curve.accuracy == pytest.approx(accuracy, abs=0.002)
    assert curve.tpr(RATES[1:]) == pytest.approx(found[1:], abs=0.002)
    assert curve.tpr(0.01) == curve.tpr(RATES)[2]


@pytest.mark.parametrize(("noise", "rate"), [(0.02, 0.3), (0.3, 0.5), (1, 0.01), (50, 0.9)])
def test_no_threshold_on_a_step_beats_the_curve_in_either_direction(noise, rate):
    curve = trade_off([query(GaussianMechanism(noise, rate, 1))])
    thresholds = np.linspace(-5 * noise, 1 + 5 * noise, 101)
    absent = norm.sf(thresholds / noise)
    present = (1 - rate) * absent + rate * norm.sf((thresholds - 1) / noise)
    assert np.all(present <= curve.tpr(absent) + 1e-12)
    assert np.all(1 - absent <= curve.tpr(1 - present) + 1e-12)
    assert curve.accuracy == pytest.approx((1 + max(present - absent)) / 2, abs=1e-5)


def test_composed_steps_stay_above_a_lower_bound():
    mechanism = GaussianMechanism(3, 0.25, 10)
    accuracy, _ = second_opinion([(mechanism,)], pessimistic=False, spacing=1e-4)
    assert 0 <= trade_off([query(mechanism)]).accuracy - accuracy < 0.001


def test_a_start_alone_allows_what_its_epsilon_does():
    curve = trade_off([], [(1, 1e-5)])
    assert curve.accuracy == pytest.approx((math.e + 1e-5) / (1 + math.e))
    assert curve.tpr(0.01) == pytest.approx(0.01 * math.e + 1e-5, rel=1e-4)


def test_nothing_read_and_nothing_hidden():
    assert trade_off([]).accuracy == 0.5
    assert trade_off([]).tpr(RATES) == pytest.approx(RATES)
    noisy = query(GaussianMechanism(1, 0.1, 5))
    for curve in (
        trade_off([noisy, query(GaussianMechanism(0, 0.1, 5))]),
        trade_off([noisy], [(math.inf, 0)]),
    ):
        assert (curve.accuracy, curve.tpr(0)) == (1, 1)


@pytest.mark.parametrize("start", [(-1, 1e-5), (math.nan, 1e-5), (1, -1e-5)])
def test_a_start_out_of_range_is_refused(start):
    with pytest.raises(ValueError, match="no guarantee"):
        trade_off([], [start])
