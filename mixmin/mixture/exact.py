"""The objective and its exact optimum. Neither is private: they are references for the learner."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import logsumexp

from mixmin.errors import InputError
from mixmin.mixture.inputs import as_floats, as_log_likelihoods, unit_indices_of
from mixmin.mixture.scores import Array, Likelihood, Scores, require_likelihood, zero_invalid_rows

_TOLERANCE = 1e-6
_WARM_UP_STEPS, _MAX_NEWTON_STEPS = 30, 100
# Short of a full step, so that no weight reaches 0, from where it could not grow back.
_STEP_LENGTHS = 0.999 * 0.5 ** np.arange(12)


def mixture_loss(
    weights: ArrayLike,
    log_likelihoods: ArrayLike,
    units: ArrayLike | None = None,
    *,
    likelihood: Likelihood = "label",
) -> float:
    """-log Σ_s w_s L_s, averaged over a unit's records, then over units and outputs. Not private.

    Both kinds of likelihood have this one objective; they differ in how the learner descends it.
    """
    values, unit_indices, shape = _read(log_likelihoods, units, likelihood)
    mixture = as_floats(weights, "weights")
    if mixture.shape not in (shape, values.shape[1:], shape[-1:]):
        raise InputError(f"weights must have shape {list(shape)}, not {list(mixture.shape)}")
    with np.errstate(divide="ignore", over="ignore"):
        losses = -logsumexp(zero_invalid_rows(values) + np.log(mixture), axis=2).mean(axis=1)
    return float(np.mean(np.bincount(unit_indices, losses) / np.bincount(unit_indices)))


def exact_optimum(
    log_likelihoods: ArrayLike, units: ArrayLike | None = None, *, likelihood: Likelihood = "label"
) -> Array:
    """The weights, [k] or [outputs, k], with the least `mixture_loss`, to within 1e-6 nats. Not private."""
    values, unit_indices, shape = _read(log_likelihoods, units, likelihood)
    scores = Scores.read(values, unit_indices, offered=np.ones(values.shape[1:], np.bool_))
    outputs = zip(scores.relative, scores.shares[..., 0], strict=True)
    optima = [_optimum(rows[shares > 0], shares[shares > 0]) for rows, shares in outputs]
    return np.reshape(optima, shape)


def _read(
    log_likelihoods: ArrayLike, units: ArrayLike | None, likelihood: Likelihood
) -> tuple[Array, NDArray[np.intp], tuple[int, ...]]:
    require_likelihood(likelihood)
    values, shape = as_log_likelihoods(log_likelihoods)
    if not len(values):
        raise InputError("log_likelihoods holds no records, so there is no loss")
    return values, unit_indices_of(units, len(values)), shape


def _optimum(relative: Array, shares: Array) -> Array:
    """Newton steps, each a quadratic programme as in mix-SQP (Kim et al., 2020), between steps of EM.

    Given the whole problem, conic solvers stall far from the optimum once there are thousands of records.
    """
    num_records, num_sources = relative.shape
    weights: Array = np.full(num_sources, 1 / num_sources)
    if not num_records:
        return weights
    shares = shares / shares.sum()

    def mean_ratios() -> Array:
        """By convexity, no weights have a loss that is lower by more than the largest of these, less 1."""
        return np.asarray((shares / (relative @ weights)) @ relative)

    for _ in range(_WARM_UP_STEPS):
        weights = np.maximum(weights * mean_ratios(), _TOLERANCE**2)
    for _ in range(_MAX_NEWTON_STEPS):
        if (ratios := mean_ratios()).max() < 1 + _TOLERANCE:
            weights /= weights.sum()
            return weights
        useful = (weights > 0.01 * shares.min()) | (ratios > 1)
        target = np.zeros(num_sources)
        target[useful] = _newton_target(relative[:, useful] / (relative @ weights)[:, None], shares)
        candidates = weights[:, None] + np.outer(target - weights, [*_STEP_LENGTHS, 0])
        weights = candidates[:, np.argmax(shares @ np.log(relative @ candidates))]
        weights = np.maximum(weights * mean_ratios(), _TOLERANCE**2)
    raise RuntimeError(f"the exact optimum was not found in {_MAX_NEWTON_STEPS} steps")


def _newton_target(ratios: Array, shares: Array) -> Array:
    """The weights that minimise the loss's second-order expansion, from [records, k] ratios L / (L·w)."""
    import cvxpy as cp

    curvature = ratios.T @ (shares[:, None] * ratios)
    # In these units the curvature has a diagonal of about 1, however unequal the weights are.
    unit = 1 / np.sqrt(np.maximum(curvature.diagonal(), 1))
    scaled = cp.Variable(len(unit), nonneg=True)
    quadratic = cp.quad_form(scaled, cp.psd_wrap(curvature * np.outer(unit, unit)))
    expansion = quadratic / 2 - 2 * (shares @ ratios * unit) @ scaled
    problem = cp.Problem(cp.Minimize(expansion), [unit @ scaled == 1])
    problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11)
    target: Array = np.maximum(scaled.value, 0) * unit
    return target / float(target.sum())
