"""The objective and its exact optimum. Neither is private: they are yardsticks for the learner."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from mixmin.mixture.scores import (
    Array,
    Likelihood,
    Scores,
    as_cells,
    as_floats,
    number_units,
    require_likelihood,
)


def mixture_loss(
    weights: Any, log_likelihoods: Any, units: Any = None, *, likelihood: Likelihood = "label"
) -> float:
    """-log Σ_s w_s L_s, averaged over a unit's records, then over units and outputs. Not private.

    Both kinds of likelihood have this one objective; they differ in how the learner descends it.
    """
    scores, shape = _read(log_likelihoods, units, likelihood)
    mixture = as_floats(weights, "weights")
    if mixture.shape not in (shape, shape[-1:]):
        raise ValueError(f"weights must have shape {list(shape)}, not {list(mixture.shape)}")
    with np.errstate(divide="ignore"):
        losses = -scores.best - np.log(scores.relative @ mixture[..., None])[..., 0]
    return float(np.mean(losses @ scores.record_shares)) / len(scores.sizes)


def exact_optimum(log_likelihoods: Any, units: Any = None, *, likelihood: Likelihood = "label") -> Array:
    """The weights, [k] or [outputs, k], with the least `mixture_loss`. Not private."""
    scores, shape = _read(log_likelihoods, units, likelihood)
    shares = scores.record_shares
    rows = zip(scores.relative, scores.informative, strict=True)
    return np.array([_solve(relative[known], shares[known]) for relative, known in rows]).reshape(shape)


def _read(log_likelihoods: Any, units: Any, likelihood: Likelihood) -> tuple[Scores, tuple[int, ...]]:
    require_likelihood(likelihood)
    cells, shape = as_cells(log_likelihoods)
    if not len(cells):
        raise ValueError("log_likelihoods holds no records, so there is no loss")
    return Scores.read(cells, number_units(units, len(cells)), np.ones(cells.shape[1:], np.bool_)), shape


def _solve(relative: Array, shares: Array) -> Array:
    import cvxpy as cp

    num_records, num_sources = relative.shape
    if not num_records:
        return np.full(num_sources, 1 / num_sources)
    weights = cp.Variable(num_sources, nonneg=True)
    fit = shares / shares.sum() @ cp.log(relative @ weights)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cp.Problem(cp.Maximize(fit), [cp.sum(weights) == 1]).solve(solver=cp.CLARABEL)
    solution: Array = np.maximum(weights.value, 0)
    return solution / float(solution.sum())
