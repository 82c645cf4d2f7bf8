"""The learner that sums over the positives, on records that are Gaussian around each of their labels."""

import numpy as np
import pytest
from scipy.special import expit, logit

from mixmin.mixture import descend, plan_learner
from mixmin.mixture.positives import Reference
from mixmin.privacy.keys import SecretKey

RATES = np.array([0.01, 0.02, 0.04, 0.08, 0.16, 0.3])
SEPARATION = 1.5


def population(size, seed, shift=0.0):
    """Each label's true probabilities, and the labels."""
    rng = np.random.default_rng(seed)
    labels = rng.random((size, len(RATES))) < RATES
    features = SEPARATION * labels + rng.normal(size=labels.shape) + shift
    return expit(logit(RATES) + SEPARATION * features - SEPARATION**2 / 2), labels


def reference(num_outputs):
    probabilities, _ = population(3000, seed=0)
    labels = np.tile(np.arange(len(RATES)), (num_outputs, 1))
    return Reference(probabilities, np.ones(probabilities.shape, dtype=bool), labels)


def learn(values, units, *, mu=0.27, num_units=2000, prior=None, seed=0, observer=None):
    outputs = values.shape[1] - 1
    public = {"likelihood": "label", "reference": reference(outputs), "num_units": num_units}
    mechanism = plan_learner(mu, num_outputs=outputs, num_sources=len(RATES), **public)
    prior = np.ones((outputs, len(RATES))) if prior is None else prior
    key = SecretKey.insecure(seed)
    return descend(values, units, mechanism=mechanism, key=key, prior=prior, observer=observer, **public)


def learn_from(probabilities, positive, **settings):
    values = reference(positive.shape[1]).statistics(probabilities, positive)
    return learn(values, np.arange(len(values)), num_units=len(values), **settings)


def of_positives(weights):
    """Each source's share of the soft labels. A much rarer source may keep some weight, and adds little."""
    return weights * RATES / (weights @ RATES)[:, None]


@pytest.mark.parametrize("shift", [0.0, np.array([1, 0, 0, -1, 0, 0])], ids=["alike", "shifted"])
def test_each_output_ends_on_its_own_source(shift):
    probabilities, labels = population(3000, seed=1, shift=shift)
    weights = learn_from(probabilities, labels[:, [4, 2, 3]])
    assert weights.argmax(axis=1).tolist() == [4, 2, 3]
    assert (of_positives(weights)[[0, 1, 2], [4, 2, 3]] > 0.9).all()


def test_a_rare_output_finds_a_common_source_and_not_the_rarest():
    probabilities, labels = population(6000, seed=2)
    thinned = labels[:, [5]] & (np.random.default_rng(0).random((6000, 1)) < 0.05)
    found = [of_positives(learn_from(probabilities, thinned, seed=n))[0, 5] for n in range(5)]
    assert np.median(found) > 0.9


def test_a_union_of_sources_is_shared_among_them():
    probabilities, labels = population(10_000, seed=3)
    weights = learn_from(probabilities, labels[:, 2:4].any(axis=1, keepdims=True))
    np.testing.assert_allclose(of_positives(weights)[0], [0, 0, 1 / 3, 2 / 3, 0, 0], atol=0.05)


def test_noise_leaves_a_good_prior_and_evidence_overturns_a_bad_one():
    probabilities, labels = population(3000, seed=4)
    prior = np.array([[0.02, 0.02, 0.02, 0.92, 0.02, 0]])
    few = [learn_from(probabilities[:30], labels[:30, [3]], prior=prior, seed=seed) for seed in range(10)]
    assert np.mean(few, axis=0)[0, 3] > 0.75
    weights = learn_from(probabilities, labels[:, [4]], prior=prior)
    assert (weights[0, 4], weights[0, 5]) == (pytest.approx(1, abs=0.1), 0)


@pytest.mark.parametrize("value", [1.0, -1.0, 1e300, np.inf, np.nan])
@pytest.mark.usefixtures("same_noise_whatever_the_sum")
def test_a_unit_moves_the_sum_by_at_most_one_whatever_it_holds(value):
    probabilities, labels = population(40, seed=5)
    values, units, sums = reference(6).statistics(probabilities, labels), np.arange(40) // 2, []
    more = np.concatenate([values, np.full((9, *values.shape[1:]), value)]), np.append(units, [77] * 9)
    for data in (values, units), more, (values[:0], units[:0]):
        weights = learn(*data, observer=lambda _, total: sums.append(total))
        np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert np.linalg.norm(sums[1] - sums[0]) == pytest.approx(float(abs(value) == 1), abs=1e-9)
    by_hand = [values[units == unit].mean(axis=0) for unit in range(20)]
    clipped = sum(one / max(np.linalg.norm(one), 1) for one in by_hand)
    np.testing.assert_allclose(sums[0] - sums[2], clipped, atol=1e-9)
    assert sums[2].std() == pytest.approx(1 / 0.27, rel=0.25)


def test_proxies_that_have_learned_nothing_still_give_weights():
    flat = Reference(np.tile(RATES, (50, 1)), np.ones((50, 6), dtype=bool), np.arange(6)[None])
    values = flat.statistics(flat.probabilities, np.arange(50)[:, None] < 5)
    public = {"likelihood": "label", "reference": flat, "num_units": 50}
    mechanism = plan_learner(np.inf, num_outputs=1, num_sources=6, **public)
    key = SecretKey.insecure(0)
    weights = descend(values, np.arange(50), mechanism=mechanism, key=key, prior=np.ones((1, 6)), **public)
    assert weights.sum() == pytest.approx(1)
