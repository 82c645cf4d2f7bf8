"""The objective and its exact optimum. Neither is private: they are yardsticks for the learner."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from mixmin.errors import InputError
from mixmin.mixture.inputs import as_cells, as_floats, number_units
from mixmin.mixture.scores import Array, Likelihood, Scores, blank_unreadable, require_likelihood

_NEGLIGIBLE = 1e-9
_SLOPE_TOLERANCE = 1e-5


def mixture_loss(
    weights: Any, log_likelihoods: Any, units: Any = None, *, likelihood: Likelihood = "label"
) -> float:
    """-log Σ_s w_s L_s, averaged over a unit's records, then over units and outputs. Not private.

    Both kinds of likelihood have this one objective; they differ in how the learner descends it.
    """
    cells, unit_numbers, shape = _read(log_likelihoods, units, likelihood)
    mixture = as_floats(weights, "weights")
    if mixture.shape not in (shape, cells.shape[1:], shape[-1:]):
        raise InputError(f"weights must have shape {list(shape)}, not {list(mixture.shape)}")
    with np.errstate(divide="ignore", over="ignore"):
        losses = -logsumexp(blank_unreadable(cells) + np.log(mixture), axis=2).mean(axis=1)
    return float(np.mean(np.bincount(unit_numbers, losses) / np.bincount(unit_numbers)))


def exact_optimum(log_likelihoods: Any, units: Any = None, *, likelihood: Likelihood = "label") -> Array:
    """The weights, [k] or [outputs, k], with the least `mixture_loss`. Not private."""
    cells, unit_numbers, shape = _read(log_likelihoods, units, likelihood)
    scores = Scores.read(cells, unit_numbers, offered=np.ones(cells.shape[1:], np.bool_))
    outputs = zip(scores.relative, scores.shares[..., 0], strict=True)
    return np.array([_optimum(rows[shares > 0], shares[shares > 0]) for rows, shares in outputs]).reshape(
        shape
    )


def _read(
    log_likelihoods: Any, units: Any, likelihood: Likelihood
) -> tuple[Array, NDArray[np.intp], tuple[int, ...]]:
    require_likelihood(likelihood)
    cells, shape = as_cells(log_likelihoods)
    if not len(cells):
        raise InputError("log_likelihoods holds no records, so there is no loss")
    return cells, number_units(units, len(cells)), shape


def _optimum(relative: Array, shares: Array) -> Array:
    """Solve over the sources that look useful, and add others for as long as one would lower the loss.

    The optimum has few sources, and the solver's time grows with the square of their number.
    """
    num_records, num_sources = relative.shape
    weights = np.full(num_sources, 1 / num_sources)
    if not num_records:
        return weights
    shares = shares / shares.sum()

    def slopes() -> Array:
        """At the optimum these are 1 for the sources with weight, and at most 1 for the others."""
        mean_ratios: Array = (shares / np.maximum(relative @ weights, _NEGLIGIBLE**2)) @ relative
        return mean_ratios

    for _ in range(200):
        weights *= slopes()
    chosen = (weights > 0.01 * shares.min()) & (slopes() > 0.99)
    while True:
        weights[:] = 0
        weights[chosen] = _solve(relative[:, chosen], shares)
        missing = ~chosen & (slopes() > 1 + _SLOPE_TOLERANCE)
        if not missing.any():
            return weights
        chosen |= missing


def _solve(relative: Array, shares: Array) -> Array:
    import cvxpy as cp

    # Dropping what cannot matter keeps the problem well scaled, and sparse for texts.
    relative = np.where(relative > _NEGLIGIBLE, relative, 0)
    weights = cp.Variable(relative.shape[1], nonneg=True)
    fit = shares / shares.mean() @ cp.log(relative @ weights + _NEGLIGIBLE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Solution may be inaccurate")
        cp.Problem(cp.Maximize(fit), [cp.sum(weights) == 1]).solve(solver=cp.CLARABEL, accept_unknown=True)
    solution: Array = np.maximum(weights.value, 0)
    return solution / float(solution.sum())
