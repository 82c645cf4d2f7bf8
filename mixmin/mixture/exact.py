"""The objective and its exact optimum. Neither is private: they are yardsticks for the learner."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

from mixmin.errors import InputError
from mixmin.mixture.inputs import as_cells, as_floats, number_units
from mixmin.mixture.scores import Array, Likelihood, Scores, blank_unreadable, require_likelihood

_TOLERANCE = 1e-6
_WARM_UP_STEPS, _MOST_NEWTON_STEPS = 30, 100
# Short of a full step, so that no weight reaches 0, from where it could not grow back.
_STEP_LENGTHS = 0.999 * 0.5 ** np.arange(12)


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
    """The weights, [k] or [outputs, k], with the least `mixture_loss`, to within 1e-6 nats. Not private."""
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
    """Newton steps, each a quadratic programme as in mix-SQP (Kim et al., 2020), between steps of EM.

    Given the whole problem, conic solvers stall far from the optimum once there are thousands of records.
    """
    num_records, num_sources = relative.shape
    weights: Array = np.full(num_sources, 1 / num_sources)
    if not num_records:
        return weights
    shares = shares / shares.sum()

    def slopes() -> Array:
        """By convexity, no weights have a loss that is lower by more than the largest of these, less 1."""
        mean_ratios: Array = (shares / (relative @ weights)) @ relative
        return mean_ratios

    for _ in range(_WARM_UP_STEPS):
        weights = np.maximum(weights * slopes(), _TOLERANCE**2)
    for _ in range(_MOST_NEWTON_STEPS):
        if (slope := slopes()).max() < 1 + _TOLERANCE:
            weights /= weights.sum()
            return weights
        useful = (weights > 0.01 * shares.min()) | (slope > 1)
        target = np.zeros(num_sources)
        target[useful] = _newton_target(relative[:, useful] / (relative @ weights)[:, None], shares)
        candidates = weights[:, None] + np.outer(target - weights, [*_STEP_LENGTHS, 0])
        weights = candidates[:, np.argmax(shares @ np.log(relative @ candidates))]
        weights = np.maximum(weights * slopes(), _TOLERANCE**2)
    raise RuntimeError(f"the exact optimum was not found in {_MOST_NEWTON_STEPS} steps")


def _newton_target(ratios: Array, shares: Array) -> Array:
    """The weights that minimise the loss's second-order expansion, from [records, k] ratios L / (L·w)."""
    import cvxpy as cp

    curvature = ratios.T @ (shares[:, None] * ratios)
    # In these units the curvature has a diagonal of about 1, however unequal the weights are.
    unit = 1 / np.sqrt(np.maximum(curvature.diagonal(), 1))
    scaled = cp.Variable(len(unit), nonneg=True)
    bend = cp.quad_form(scaled, cp.psd_wrap(curvature * np.outer(unit, unit)))
    expansion = bend / 2 - 2 * (shares @ ratios * unit) @ scaled
    problem = cp.Problem(cp.Minimize(expansion), [unit @ scaled == 1])
    problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11)
    target: Array = np.maximum(scaled.value, 0) * unit
    return target / float(target.sum())
