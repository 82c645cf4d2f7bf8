"""The objective, its exact optimum and the cap, against plain formulas and other solvers."""

import cvxpy as cp
import numpy as np
import pytest
from scipy.optimize import minimize

from mixmin.errors import InputError
from mixmin.mixture import cap_weights, exact_optimum, mixture_loss
from tests.mixture.problems import labels, sparse_truth, texts


def test_the_loss_counts_each_unit_once():
    cells = np.log([[0.5, 0.1], [0.2, 0.4], [0.9, 0.3]])
    expected = -((np.log(0.2) + np.log(0.35)) / 2 + np.log(0.45)) / 2
    assert mixture_loss([0.25, 0.75], cells, ["a", "a", "b"]) == pytest.approx(expected)


@pytest.mark.parametrize("make", [labels, texts])
@pytest.mark.parametrize("seed", range(3))
def test_the_optimum_is_that_of_the_whole_problem(make, seed):
    rng = np.random.default_rng(seed)
    cells, units = make(rng.dirichlet(np.full(20, 0.2)), 120, seed), rng.integers(50, size=120)
    weights = cp.Variable(20, nonneg=True)
    fits = cp.log(np.exp(cells - cells.max(axis=1, keepdims=True)) @ weights)
    cp.Problem(cp.Maximize(fits @ (1 / np.bincount(units)[units])), [cp.sum(weights) == 1]).solve()
    np.testing.assert_allclose(exact_optimum(cells, units), weights.value, atol=1e-3)


@pytest.mark.parametrize("sharpness", [0.1, 1, 5])
def test_no_source_could_lower_the_loss_of_many_records(sharpness):
    cells = sharpness * labels(sparse_truth(12), 8000)
    likelihoods = np.exp(np.hstack([cells, cells[:, :2]]))
    weights = exact_optimum(np.log(likelihoods))
    assert weights.sum() == pytest.approx(1)
    assert (likelihoods / (likelihoods @ weights)[:, None]).mean(axis=0).max() < 1 + 2e-6


def test_the_optimum_for_pure_texts_is_their_frequency():
    cells = np.where(np.eye(4)[[0, 0, 0, 1, 2]], -900, -np.inf)
    np.testing.assert_allclose(exact_optimum(cells), [0.6, 0.2, 0.2, 0], atol=1e-4)


def test_an_output_without_known_labels_stays_uniform():
    known = labels(sparse_truth(4), 100)
    weights = exact_optimum(np.stack([known, np.full_like(known, np.nan)], axis=1))
    np.testing.assert_allclose(weights, [exact_optimum(known), [0.25] * 4], atol=1e-6)


def test_the_loss_needs_records_and_weights_that_fit():
    with pytest.raises(InputError, match="no records"):
        exact_optimum(np.zeros((0, 3)))
    with pytest.raises(InputError, match=r"shape \[3\]"):
        mixture_loss([0.5, 0.5], np.zeros((4, 3)))


@pytest.mark.parametrize("seed", range(4))
def test_the_cap_is_the_nearest_mixture_that_fits(seed):
    weights = np.random.default_rng(seed).dirichlet([5, 5, 1, 1, 1], size=2)
    domains, limits = np.array([0, 0, 1, 2, 2]), np.array([0.3, 0.3, 0.9])
    constraints = [
        {"type": "eq", "fun": lambda flat: flat.reshape(2, 5).sum(axis=1) - 1},
        {"type": "ineq", "fun": lambda flat: limits - np.bincount(domains, flat.reshape(2, 5).mean(axis=0))},
    ]
    start = weights.ravel()
    nearest = minimize(
        lambda flat: np.square(flat - start).sum(),
        start,
        bounds=[(0, 1)] * 10,
        constraints=constraints,
        tol=1e-12,
    )
    np.testing.assert_allclose(cap_weights(weights, domains, limits).ravel(), nearest.x, atol=1e-4)


def test_the_cap_leaves_what_fits_and_what_is_not_on_offer():
    weights = [[0.9, 0.1, 0.0]]
    assert cap_weights(weights, [0, 1, 2], [0.9, np.inf, 0]).tolist() == weights
    capped = cap_weights(weights, [0, 1, 2], [0.5, 1, 1], offered=[[True, True, False]])
    np.testing.assert_allclose(capped, [[0.5, 0.5, 0]], atol=1e-6)
    assert capped[0, 2] == 0


@pytest.mark.parametrize(
    ("domains", "limits", "offered", "message"),
    [
        ([0, 1], [0.3, 0.3], None, "add up to 0.6"),
        ([0, 1], [0.5, 1], [[True, False]], "on offer"),
        ([0, 1], [np.nan, 1], None, "at least 0"),
        ([0, 2], [1, 1], None, "an index into max_shares"),
    ],
)
def test_a_cap_that_cannot_be_met_is_refused(domains, limits, offered, message):
    with pytest.raises(InputError, match=message):
        cap_weights([[1.0, 0.0]], domains, limits, offered=offered)
