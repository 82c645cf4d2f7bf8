"""The private weights come close to the optimum where they can, and stay at the prior where they cannot."""

import math

import numpy as np
import pytest
from scipy import integrate, stats

from mixmin.mixture import exact_optimum, learn_mixture, shrinkage
from tests.mixture.problems import labels, leftover, planned, sparse_truth, texts, watch

pytestmark = pytest.mark.filterwarnings("error")
MAKERS = {"label": labels, "sequence": texts}


def learned(cells, num_seeds, epsilon=1, **settings):
    for seed in range(num_seeds):
        yield learn_mixture(cells, epsilon=epsilon, delta=1e-5, insecure_seed=seed, **settings).weights


@pytest.mark.parametrize("likelihood", MAKERS)
@pytest.mark.parametrize("seed", range(3))
def test_without_noise_it_finds_the_exact_optimum(likelihood, seed):
    rng = np.random.default_rng(seed)
    cells = MAKERS[likelihood](rng.dirichlet(np.full(8, 0.4)), 300, seed)
    units = rng.integers(100, size=300)
    (weights,) = learned(cells, 1, math.inf, units=units, likelihood=likelihood)
    np.testing.assert_allclose(weights, exact_optimum(cells, units), atol=2e-3)


@pytest.mark.parametrize(("likelihood", "num_sources"), [("label", 14), ("label", 64), ("sequence", 100)])
def test_2000_units_leave_little_even_if_miscounted(likelihood, num_sources):
    cells = MAKERS[likelihood](sparse_truth(num_sources), 2000)
    judge = leftover(cells)
    for num_units in (None, 1000, 2000, 4000):
        runs = learned(cells, 2, num_units=num_units, likelihood=likelihood)
        assert np.mean([judge(weights) for weights in runs]) < 0.05


@pytest.mark.parametrize("likelihood", MAKERS)
@pytest.mark.parametrize("num_sources", [4, 14, 64])
def test_30_units_do_no_harm(likelihood, num_sources):
    cells = MAKERS[likelihood](sparse_truth(num_sources), 1000)
    judge = leftover(cells)
    runs = (next(learned(part, 1, likelihood=likelihood)) for part in cells[:600].reshape(20, 30, -1))
    assert np.mean([judge(weights) for weights in runs]) < 1.02


def test_a_prior_that_is_right_is_kept():
    prior = 0.9 * np.eye(14, 17) + 0.1 / 17
    cells = np.stack([labels(truth, 400, seed) for seed, truth in enumerate(prior)], axis=1)
    distances = [np.abs(weights - prior).sum(axis=1).mean() / 2 for weights in learned(cells, 5, prior=prior)]
    assert np.mean(distances) < 0.06


def test_a_prior_that_is_wrong_is_left():
    cells = labels(sparse_truth(10), 2000)
    (weights,) = learned(cells, 1, prior=0.9 * np.eye(10)[9] + 0.01)
    assert leftover(cells)(weights) < 0.05


@pytest.mark.parametrize("likelihood", MAKERS)
def test_a_hopeless_problem_returns_the_prior(likelihood):
    prior = np.array([0.1, 0.2, 0.3, 0.4])
    cells = MAKERS[likelihood](sparse_truth(4), 30)
    for weights in learned(cells, 10, epsilon=1e-4, prior=prior, num_units=30, likelihood=likelihood):
        np.testing.assert_allclose(weights, prior, atol=0.03)


def test_each_output_gets_its_own_mixture():
    truths = np.array([sparse_truth(6), sparse_truth(6)[::-1]])
    cells = np.stack([labels(truth, 3000, seed) for seed, truth in enumerate(truths)], axis=1)
    cells[::2, 1] = np.nan
    (weights,) = learned(cells, 1)
    np.testing.assert_allclose(weights, truths, atol=0.06)


def test_the_published_rule_is_exponentiated_descent_on_clipped_gradients():
    cells = labels(sparse_truth(5), 50)
    expected = np.full(5, 0.2)
    for _ in range(100):
        gradients = [row / (row @ expected) for row in np.exp(cells)]
        expected *= np.exp(np.mean([one / max(np.linalg.norm(one), 1) for one in gradients], axis=0))
        expected /= expected.sum()
    weights, _ = watch(cells[:, None], np.arange(50), planned((1, 5), "label", "published", math.inf, 50))
    np.testing.assert_allclose(weights[0], expected, atol=1e-9)


@pytest.mark.parametrize("measured", [-0.03, 0.0, 0.01, 0.09])
def test_shrinkage_is_the_posterior_mean(measured, monkeypatch):
    monkeypatch.setattr(shrinkage, "_EM_STEPS", 0)
    masses = np.geomspace(1e-10, 1, 20_001)
    density = (
        stats.expon.pdf(masses[:, None], scale=0.01 * shrinkage._MULTIPLES) @ shrinkage._PRIOR_FREQUENCIES
    )
    posterior = density * stats.norm.pdf(measured, masses, 0.01)
    expected = integrate.trapezoid(masses * posterior, masses) / integrate.trapezoid(posterior, masses)
    found = shrinkage.expected_masses(np.array([[measured]]), 0.01, np.array([[0.01]]))
    assert found.item() == pytest.approx(expected, rel=1e-4)
